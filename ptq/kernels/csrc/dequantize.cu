// out[N, K] = the dense copy of a packed weight. A block takes a weight tile, and stores whole lines.

#include "weights.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    dequantize(const WeightTile* __restrict__ weight_tiles, const float* row_scales, u16* __restrict__ out, int N, int K) {
  __shared__ alignas(16) u32 pairs[2][SIDE / 2][SIDE / 2 + 4];  // even rows, then odd; the padding spreads the banks
  UNROLL for (int half = 0; half < 2; ++half) {
    Operand slices[4];
    decode(slices, weight_tiles[u64(blockIdx.y) * gridDim.x + blockIdx.x], half);
    UNROLL for (int i = 0; i < 16; ++i) {
      u32 pair = times(slices[i / 4][i % 4], power_of_two(SHRINK_EXPONENT));
      if (BYTE_SCALES) {
        const float scale = row_scales[SIDE * blockIdx.y + threadIdx.x / 4 * 2 + i % 2];
        pair = to_halves(scale * to_float(pair), scale * to_float(pair >> 16));
      }
      pairs[i % 2][threadIdx.x / 4][32 * half + i / 2 * 4 + threadIdx.x % 4] = pair;
    }
  }
  __syncthreads();
  UNROLL for (int i = 0; i < 8; ++i) {
    const int row = 16 * i + threadIdx.x / 16, chunk = threadIdx.x % 16, n = SIDE * blockIdx.y + row, k = SIDE * blockIdx.x + 8 * chunk;
    if (n < N && k < K) *reinterpret_cast<uint4*>(out + u64(n) * K + k) = *reinterpret_cast<uint4*>(&pairs[row % 2][row / 2][4 * chunk]);
  }
}
