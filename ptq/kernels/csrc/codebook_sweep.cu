// Rounds the panel of columns from `start` to a codebook's vectors, a group at a time. Each group is tried under the
// scales near its likely one, and keeps the trial that errs least. See codebook_reference.py for the method.
// A warp takes one row. The threads of one trial each search a part of the codebook, and do all else alike.
//
// weight, feedback, codes, errors [batch, N, K]    carried [batch, N, PANEL]    U [batch, K, K]    pivots [batch, K]
// units, scales [batch, N, K / GROUP]              vectors [BOOKS, CODES, DIMENSIONS]              multiples [MULTIPLES]
//
// Without U no column passes anything on, and one launch takes all panels, along the grid's second dimension.
// With `keeps`, the weights are on the codebook already, and nothing is written unless a trial beats them.

constexpr int THREADS = 32 * ROWS, SPAN = 8, VECTORS = SPAN / DIMENSIONS, PARTS = 32 / (BOOKS * TRIALS);
static_assert(PARTS * BOOKS * TRIALS == 32, "a row's trials fill a warp");

INLINE void load_four(float* values, const float* from) {
  const float4 four = *reinterpret_cast<const float4*>(from);
  values[0] = four.x, values[1] = four.y, values[2] = four.z, values[3] = four.w;
}

// For each of a span's vectors, the code with the least sum of metric * (vector - aim)^2.
// One pass over the codebook serves them all.
INLINE void nearest_codes(const float* __restrict__ book, const float* aim, const float* metric, int (&best)[VECTORS]) {
  const int part = threadIdx.x % PARTS;
  float slopes[SPAN], least[VECTORS];
  UNROLL for (int i = 0; i < SPAN; ++i) slopes[i] = -2.f * metric[i] * aim[i];
  UNROLL for (int v = 0; v < VECTORS; ++v) least[v] = __uint_as_float(0x7f800000), best[v] = part;
  _Pragma("unroll 8") for (int first = 0; first < CODES; first += PARTS) {
    float values[DIMENSIONS];
    UNROLL for (int i = 0; i < DIMENSIONS; i += 4) load_four(values + i, book + (first + part) * DIMENSIONS + i);
    UNROLL for (int v = 0; v < VECTORS; ++v) {
      float cost = 0.f;
      UNROLL for (int i = 0, j = DIMENSIONS * v; i < DIMENSIONS; ++i, ++j) cost = fmaf(fmaf(metric[j], values[i], slopes[j]), values[i], cost);
      if (cost < least[v]) least[v] = cost, best[v] = first + part;
    }
  }
  UNROLL for (int v = 0; v < VECTORS; ++v) UNROLL for (int gap = PARTS / 2; gap; gap /= 2) {
    const float cost = __shfl_xor_sync(WHOLE_WARP, least[v], gap);
    const int code = __shfl_xor_sync(WHOLE_WARP, best[v], gap);
    if (cost < least[v] || (cost == least[v] && code < best[v])) least[v] = cost, best[v] = code;
  }
}

// Replaces `aim` by its nearest codes.
INLINE void round_span(const float* __restrict__ book, float (&aim)[SPAN], const float (&metric)[SPAN]) {
  u32 negative = 0;
  if (SIGNS) {
    int cheapest = 0;
    float least = metric[0] * fabsf(aim[0]);
    UNROLL for (int i = 0; i < SPAN; ++i) {
      negative |= u32(aim[i] < 0.f) << i;
      if (metric[i] * fabsf(aim[i]) < least) least = metric[i] * fabsf(aim[i]), cheapest = i;
    }
    if (EVEN_SIGNS) negative ^= (__popc(negative) & 1) << cheapest;
  }
  UNROLL for (int i = 0; i < SPAN; ++i) aim[i] = negative >> i & 1 ? -aim[i] : aim[i];
  int codes[VECTORS];
  nearest_codes(book, aim, metric, codes);
  UNROLL for (int i = 0; i < SPAN; ++i) {
    const float value = book[codes[i / DIMENSIONS] * DIMENSIONS + i % DIMENSIONS];
    aim[i] = negative >> i & 1 ? -value : value;
  }
}

// The first of the multiples to try, for a group whose lanes each hold a value, in units.
INLINE int first_trial(float value, const float* __restrict__ multiples, float book_rms, float book_peak) {
  float squares = value * value, peak = fabsf(value);
  UNROLL for (int gap = GROUP / 2; gap; gap /= 2) {
    squares += __shfl_xor_sync(WHOLE_WARP, squares, gap);
    peak = fmaxf(peak, __shfl_xor_sync(WHOLE_WARP, peak, gap));
  }
  const float likely = fmaxf(sqrtf(squares / GROUP) / book_rms, peak / book_peak);
  int above = 0;
  UNROLL for (int i = 0; i < MULTIPLES; ++i) above += multiples[i] < likely;
  return max(0, min(above - TRIALS / 2, MULTIPLES - TRIALS));
}

struct alignas(16) Group {
  float factors[GROUP][GROUP], costs[GROUP], metrics[GROUP];
  float residuals[GROUP][THREADS], chosen[GROUP][THREADS];
};

// `U` and `pivots` point at the group's first column.
INLINE void load_group(Group& group, const float* __restrict__ U, const float* __restrict__ pivots, int K) {
  const int thread = threadIdx.x;
  __syncthreads();
  for (int entry = thread; entry < GROUP * GROUP; entry += THREADS) {
    const int i = entry / GROUP, j = entry % GROUP;
    group.factors[i][j] = U && i < j ? U[u64(i) * K + j] : float(i == j);
  }
  if (thread < GROUP) group.costs[thread] = pivots[thread];
  __syncthreads();
  if (thread < GROUP) {
    float metric = 0.f;
    for (int j = thread; j < (thread / SPAN + 1) * SPAN; ++j)
      metric += group.factors[thread][j] * group.factors[thread][j] * group.costs[j];
    group.metrics[thread] = metric;
  }
  __syncthreads();
}

// Leaves the codes in `chosen`, and returns their loss.
INLINE float try_scale(Group& group, const float* __restrict__ weight, const float* passed_on, float scale,
                       const float* __restrict__ book) {
  const int thread = threadIdx.x;
  float loss = 0.f;
  UNROLL for (int j = 0; j < GROUP; ++j) group.residuals[j][thread] = passed_on[j];
  _Pragma("unroll 1") for (int first = 0; first < GROUP; first += SPAN) {
    float shift[SPAN], span[SPAN], metric[SPAN];
    UNROLL for (int j = 0; j < SPAN; ++j) {
      shift[j] = group.residuals[first + j][thread];
      UNROLL for (int i = 0; i < j; ++i) shift[j] -= shift[i] * group.factors[first + i][first + j];
      span[j] = (weight[first + j] + shift[j]) / scale;
      metric[j] = group.metrics[first + j];
    }
    round_span(book, span, metric);
    UNROLL for (int j = 0; j < SPAN; ++j) {
      group.chosen[first + j][thread] = span[j];
      span[j] = weight[first + j] - span[j] * scale;
    }
    _Pragma("unroll 1") for (int column = first; column < GROUP; column += 4) {
      float factors[SPAN][4];
      UNROLL for (int i = 0; i < SPAN; ++i) load_four(factors[i], &group.factors[first + i][column]);
      UNROLL for (int j = 0; j < 4; ++j) {
        float residual = group.residuals[column + j][thread];
        UNROLL for (int i = 0; i < SPAN; ++i) residual += span[i] * factors[i][j];
        group.residuals[column + j][thread] = residual;
        if (column < first + SPAN) loss += group.costs[column + j] * residual * residual;
      }
    }
  }
  return loss;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    codebook_sweep(const float* __restrict__ weight, const float* __restrict__ feedback, const float* __restrict__ U,
                   const float* __restrict__ pivots, const float* __restrict__ units, const float* __restrict__ vectors,
                   const float* __restrict__ multiples, float* __restrict__ scales, float* __restrict__ codes,
                   float* __restrict__ errors, int N, int K, float book_rms, float book_peak,
                   const float* __restrict__ carried, int start, int keeps) {
  __shared__ Group group;
  __shared__ float passed_on[ROWS][PANEL], made[ROWS][GROUP];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, trial = lane / PARTS, row_blocks = (N + ROWS - 1) / ROWS;
  const int member = blockIdx.x / row_blocks, own_row = blockIdx.x % row_blocks * ROWS + warp, column = lane % GROUP;
  const u64 row = u64(member) * N + min(own_row, N - 1);
  const float* book = vectors + trial / TRIALS * CODES * DIMENSIONS;
  start += blockIdx.y * PANEL;
  for (int j = lane; j < PANEL; j += 32)
    passed_on[warp][j] = (feedback ? feedback[row * K + start + j] : 0.f) + (carried ? carried[row * PANEL + j] : 0.f);

  for (int first = 0; first < PANEL; first += GROUP) {
    const u64 first_column = u64(member) * K + start + first, place = row * K + start + first;
    const float* factors = U ? U + first_column * K + start : nullptr;
    load_group(group, U ? factors + first : nullptr, pivots + first_column, K);
    const float* passed = passed_on[warp] + first;
    const float unit = units[place / GROUP], value = weight[place + column];
    const int lowest = first_trial((value + passed[column]) / unit, multiples, book_rms, book_peak);
    const float own_scale = unit * multiples[lowest + trial % TRIALS];
    const float loss = try_scale(group, weight + place, passed, own_scale, book);
    __syncwarp();

    // A loss is never negative, so its bits are in the same order. Of equal losses, the first trial wins.
    u64 best = u64(__float_as_uint(loss)) << 32 | lane;
    UNROLL for (int gap = 16; gap; gap /= 2) best = min(best, __shfl_xor_sync(WHOLE_WARP, best, gap));
    float loss_before = 0.f;
    UNROLL for (int j = 0; j < GROUP; ++j) loss_before += group.costs[j] * passed[j] * passed[j];
    if (own_row >= N || (keeps && __uint_as_float(best >> 32) >= loss_before)) continue;
    const int winner = best % 32;
    const float scale = __shfl_sync(WHOLE_WARP, own_scale, winner), code = group.chosen[column][32 * warp + winner];
    if (!lane) scales[place / GROUP] = scale;
    if (lane < GROUP) codes[place + lane] = code;
    if (!U) continue;
    if (lane < GROUP) errors[place + lane] = made[warp][lane] = value - code * scale;
    __syncwarp();
    for (int j = first + GROUP + lane; j < PANEL; j += 32) {
      float sum = passed_on[warp][j];
      UNROLL for (int i = 0; i < GROUP; ++i) sum += made[warp][i] * factors[u64(i) * K + j];
      passed_on[warp][j] = sum;
    }
  }
}
