// GPTQ's sweep over the columns from `start`, up to 128 of them. Column j is rounded from
//     weight[j] + feedback[j] + carried[j] + sum over i < j of (weight[i] - rounded[i]) * U[i][j].
// Rows are independent, so a thread takes one row under one range.
//
// weight, feedback, codes, errors [batch, N, K]    carried [batch, N, width]    U [batch, K, K]
// pivots, groups [batch, K]                        scales, zeros, their units [batch, N, count]
//
// With CANDIDATES, the columns are one group. Its extremes times each of `ratios` [2, CANDIDATES] are tried,
// and the range that errs least is written. Without, `groups` says which given range each column has.

#include "grid.cuh"
#include "pipeline.cuh"

constexpr int THREADS = 128, WIDEST = 128, PANEL = 16, PANELS = WIDEST / PANEL;
constexpr int TRIALS = CANDIDATES ? CANDIDATES : 1, ROWS = TRIALS < 4 ? 32 : THREADS / TRIALS;

struct Shared {
  float factors[PANEL * PANEL * PANELS * (PANELS + 1) / 2];  // each panel of U's rows, from its diagonal on
  float pivots[WIDEST], costs[THREADS];
  float2 ranges[THREADS];
  u16 codes[WIDEST][THREADS + 2];  // as bfloat16, which holds any code; the padding spreads the banks
};

static_assert(sizeof(Shared) == 72192, "solver.py asks for this much");

INLINE void pass_on(float* values, float error, const float* factors) {
  UNROLL for (int j = 0; j < PANEL; j += 4) {
    const float4 u = *reinterpret_cast<const float4*>(factors + j);
    values[j] += error * u.x, values[j + 1] += error * u.y, values[j + 2] += error * u.z, values[j + 3] += error * u.w;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    sweep(const float* __restrict__ weight, const float* __restrict__ feedback, const float* __restrict__ U,
          const float* __restrict__ pivots, const float* __restrict__ ratios, const long long* __restrict__ groups,
          float* scales, float* zeros, const float* __restrict__ scale_units, const float* __restrict__ offset_units,
          float* __restrict__ codes, float* __restrict__ errors, int N, int K, int count,
          float lowest, float highest, float largest_scale, const float* __restrict__ carried, int start, int width) {
  extern __shared__ float4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int thread = threadIdx.x, first_row = blockIdx.x * ROWS;
  const u64 columns = u64(blockIdx.y) * K + start, matrix = u64(blockIdx.y) * N;

  float* filling = shared.factors;
  for (int first = 0; first < width; first += PANEL)
    UNROLL for (int i = 0; i < PANEL; ++i, filling += WIDEST - first) {
      const bool valid = first + i < width && first + thread < width;
      if (thread < WIDEST - first) copy_async<4>(filling + thread, U + (valid ? (columns + first + i) * K + start + first + thread : 0), valid);
    }
  if (CANDIDATES) shared.pivots[thread] = thread < width ? pivots[columns + thread] : 0.f;

  // The starting values are summed by whole lines, in the room that the codes will take.
  auto starts = reinterpret_cast<float(*)[WIDEST + 1]>(shared.codes);
  _Pragma("unroll 8") for (int i = 0; i < ROWS; ++i) {
    const u64 row = matrix + min(first_row + i, N - 1), place = row * K + start + thread;
    starts[i][thread] = thread < width ? weight[place] + (feedback[place] + (carried ? carried[row * width + thread] : 0.f)) : 0.f;
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
  float values[WIDEST];
  UNROLL for (int j = 0; j < WIDEST; ++j) values[j] = starts[thread / TRIALS % ROWS][j];
  __syncthreads();

  auto given = [&](u64 row, int column) {
    const u64 place = row * count + groups[columns + column];
    return float2{scales[place], ZEROS ? zeros[place] : 0.f};
  };
  if (thread < ROWS * TRIALS) {
    const u64 row = matrix + min(first_row + thread / TRIALS, N - 1);
    float2 range = {1.f, 0.f};
    if (CANDIDATES) {
      float low = 0.f, high = 0.f;
      UNROLL for (int j = 0; j < WIDEST; ++j) low = fminf(low, values[j]), high = fmaxf(high, values[j]);
      const u64 group = row * count + start / width;
      const float2 units = {HIGHEST_MULTIPLE ? scale_units[group] : 0.f, HIGHEST_MULTIPLE && OFFSETS ? offset_units[group] : 0.f};
      low *= ratios[thread % TRIALS], high *= ratios[TRIALS + thread % TRIALS];
      range = compute_qparams(low, high, units, lowest, highest, largest_scale);
    }
    const float inverse = 1.f / range.x, *factors = shared.factors;
    float cost = 0.f;
    _Pragma("unroll 1") for (int first = 0; first < width; first += PANEL) {
      const int pitch = WIDEST - first;
      float own[PANEL];  // the weights, then their errors
      float2 ranges[PANEL];
      UNROLL for (int j = 0; j < PANEL; ++j) {
        own[j] = weight[row * K + start + min(first + j, width - 1)];
        ranges[j] = CANDIDATES ? range : given(row, min(first + j, width - 1));
      }
      UNROLL for (int j = 0; j < PANEL; ++j) {
        const float scale = ranges[j].x, zero = ZEROS ? ranges[j].y : 0.f;
        const float code = nearest_code((CANDIDATES ? values[j] * inverse : values[j] / scale) + zero, lowest, highest);
        const float rounded = (code - zero) * scale, miss = values[j] - rounded;
        if (CANDIDATES) cost += shared.pivots[first + j] * miss * miss;
        shared.codes[first + j][thread] = __float_as_uint(code) >> 16;
        pass_on(values, own[j] -= rounded, factors + j * pitch);  // the values up to j are spent, so no harm is done
      }
      // The later panels move up, so that every index into the registers is a constant.
      UNROLL for (int later = PANEL; later < WIDEST; later += PANEL) if (first + later < width) {
        UNROLL for (int j = 0; j < PANEL; ++j) values[later - PANEL + j] = values[later + j];
        UNROLL for (int i = 0; i < PANEL; ++i) pass_on(values + later - PANEL, own[i], factors + i * pitch + later);
      }
      factors += PANEL * pitch;
    }
    shared.costs[thread] = cost, shared.ranges[thread] = range;
  }
  __syncthreads();

  if (thread >= width) return;
  _Pragma("unroll 4") for (int i = 0; i < min(ROWS, N - first_row); ++i) {
    const u64 row = matrix + first_row + i, place = row * K + start + thread;
    int best = i * TRIALS;
    for (int other = best + 1; other < (i + 1) * TRIALS; ++other)
      if (shared.costs[other] < shared.costs[best]) best = other;
    const float2 range = CANDIDATES ? shared.ranges[best] : given(row, thread);
    const float code = __uint_as_float(u32(shared.codes[thread][best]) << 16);
    codes[place] = code, errors[place] = weight[place] - (code - range.y) * range.x;
    if (CANDIDATES && thread == 0) {
      scales[row * count + start / width] = range.x;
      if (ZEROS) zeros[row * count + start / width] = range.y;
    }
  }
}
