// x[M, K] as a bit for each value, set unless it is negative, and each token's mean magnitude. A block takes a token.
//
// A token's bits fill `words` words. Those past K are clear.

constexpr int THREADS = 256, WARPS = THREADS / 32;

extern "C" __global__ void __launch_bounds__(THREADS) signs(const uint4* x, u8* bits, float* scales, int K, int words) {
  __shared__ float by_warp[WARPS];
  const int count = (K + 7) / 8;
  wait_for_inputs();
  float magnitudes = 0.f;
  for (int index = threadIdx.x; index < 4 * words; index += THREADS) {
    float values[8];
    unpack(index < count ? x[u64(blockIdx.x) * count + index] : uint4{}, values);
    u32 byte = 0;
    UNROLL for (int i = 0; i < 8; ++i) {
      byte |= (8 * index + i < K && __float_as_int(values[i]) >= 0) << i;
      magnitudes += fabsf(values[i]);
    }
    bits[u64(blockIdx.x) * 4 * words + index] = byte;
  }
  magnitudes = sum_over_lanes(magnitudes);
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = magnitudes;
  __syncthreads();
  if (threadIdx.x) return;
  UNROLL for (int warp = 1; warp < WARPS; ++warp) magnitudes += by_warp[warp];
  scales[blockIdx.x] = magnitudes / K;
}
