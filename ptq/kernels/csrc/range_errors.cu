// The weighted squared rounding error of each group of a weight, under each candidate range.
// A thread takes one candidate of one group, so that neighbours read the same weights.
//
// weight [batch, N, K]    importance [batch, K]    scales, zeros, errors [batch, N, groups, candidates]

#include "grid.cuh"

extern "C" __global__ void __launch_bounds__(256)
    range_errors(const float* __restrict__ weight, const float* __restrict__ importance,
                 const float* __restrict__ scales, const float* __restrict__ zeros, float* __restrict__ errors, int N,
                 int K, int width, int groups, int candidates, float lowest, float highest) {
  const u64 index = u64(blockIdx.x) * 256 + threadIdx.x, per_matrix = u64(N) * groups * candidates;
  if (index >= per_matrix) return;
  const int row = index / candidates / groups, first = index / candidates % groups * width;
  const u64 place = blockIdx.y * per_matrix + index;
  const float scale = scales[place], inverse = 1.f / scale, zero = zeros ? zeros[place] : 0.f;
  weight += (u64(blockIdx.y) * N + row) * K;
  importance += u64(blockIdx.y) * K;
  float total = 0.f;
#pragma unroll 8
  for (int k = first; k < min(first + width, K); ++k) {
    const float exact = fmaf(weight[k], inverse, zero), error = exact - nearest_code(exact, lowest, highest);
    total = fmaf(importance[k] * error, error, total);
  }
  errors[place] = total * scale * scale;
}
