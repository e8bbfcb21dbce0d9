// GPTQ's sweep over up to 128 columns. Column j is rounded from
//     weight[j] + feedback[j] + sum over i < j of (weight[i] - rounded[i]) * U[i][j].
// Rows are independent, so a thread takes one row under one candidate range.
//
// weight, feedback, codes, errors [batch, N, width]    U [batch, 128, 128]    pivots [batch, width]
// TRIAL:  scales, zeros, costs [batch, N, count], a range for each candidate; only costs are written
// else:   scales, zeros [batch, N, count], with count 1 or a range for each column

constexpr int THREADS = 64, WIDEST = 128, PANEL = 16;

extern "C" __global__ void __launch_bounds__(THREADS)
    sweep(const float* __restrict__ weight, const float* __restrict__ feedback, const float* __restrict__ U,
          const float* __restrict__ pivots, const float* __restrict__ scales, const float* __restrict__ zeros,
          float* __restrict__ codes, float* __restrict__ errors, float* __restrict__ costs, int N, int width, int count,
          float lowest, float highest) {
  __shared__ float past[WIDEST][THREADS];  // each thread's own errors so far
  const int candidates = TRIAL ? count : 1, index = blockIdx.x * THREADS + threadIdx.x;
  if (index >= N * candidates) return;
  const u64 row = u64(blockIdx.y) * N + index / candidates, range = row * count + index % candidates;
  weight += row * width;
  feedback += row * width;
  pivots += blockIdx.y * width;
  U += u64(blockIdx.y) * WIDEST * WIDEST;

  float scale = scales[range], zero = zeros ? zeros[range] : 0.f, inverse = 1.f / scale, cost = 0.f;
  for (int first = 0; first < width; first += PANEL) {
    float weights[PANEL], values[PANEL];
    UNROLL for (int j = 0; j < PANEL; ++j) {
      weights[j] = first + j < width ? weight[first + j] : 0.f;
      values[j] = first + j < width ? weights[j] + feedback[first + j] : 0.f;
    }
    auto pass_on = [&](float error, int from) {
      const float4* factors = reinterpret_cast<const float4*>(U + from * WIDEST + first);
      UNROLL for (int j = 0; j < PANEL; j += 4) {
        const float4 u = factors[j / 4];
        values[j] += error * u.x, values[j + 1] += error * u.y, values[j + 2] += error * u.z, values[j + 3] += error * u.w;
      }
    };
#pragma unroll 4
    for (int i = 0; i < first; ++i) pass_on(past[i][threadIdx.x], i);
    UNROLL for (int j = 0; j < PANEL; ++j) {
      const int column = first + j;
      if (column >= width) break;
      if (!TRIAL && count > 1) scale = scales[range + column], zero = zeros ? zeros[range + column] : 0.f;
      const float code = nearest_code((TRIAL ? values[j] * inverse : values[j] / scale) + zero, lowest, highest);
      const float rounded = (code - zero) * scale, miss = values[j] - rounded, error = weights[j] - rounded;
      past[column][threadIdx.x] = error;
      pass_on(error, column);  // the values up to j are spent, so what lands on them does no harm
      if (TRIAL) cost += pivots[column] * miss * miss;
      else codes[row * width + column] = code, errors[row * width + column] = error;
    }
  }
  if (TRIAL) costs[range] = cost;
}
