// sum = residual + update, and out = its RMS norm. A block takes a token; `update` may be null.
//
// THREADS hold CHUNKS of 8 values each, which together cover a token.

extern "C" __global__ void __launch_bounds__(THREADS)
    add_norm(const uint4* residual, const uint4* update, const uint4* gain, uint4* sum, uint4* out, int size, float epsilon) {
  __shared__ float by_warp[THREADS / 32];
  const int count = size / 8;
  const u64 first = u64(blockIdx.x) * count;
  uint4 gains[CHUNKS];
  UNROLL for (int c = 0; c < CHUNKS; ++c) gains[c] = gain[min(c * THREADS + int(threadIdx.x), count - 1)];
  wait_for_inputs();

  float values[CHUNKS][8], other[8], squares = 0.f;
  UNROLL for (int c = 0; c < CHUNKS; ++c) {
    const int index = c * THREADS + threadIdx.x;
    if (index >= count) break;
    unpack(residual[first + index], values[c]);
    unpack(update ? update[first + index] : uint4{}, other);
    UNROLL for (int i = 0; i < 8; ++i) values[c][i] += other[i];
    const uint4 rounded = pack(values[c]);
    sum[first + index] = rounded;
    unpack(rounded, values[c]);
    UNROLL for (int i = 0; i < 8; ++i) squares += values[c][i] * values[c][i];
  }
  squares = sum_over_lanes(squares);
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = squares;
  __syncthreads();
  squares = 0.f;
  UNROLL for (int warp = 0; warp < THREADS / 32; ++warp) squares += by_warp[warp];

  const float factor = rsqrtf(squares / size + epsilon);
  UNROLL for (int c = 0; c < CHUNKS; ++c) {
    const int index = c * THREADS + threadIdx.x;
    if (index >= count) break;
    unpack(gains[c], other);
    UNROLL for (int i = 0; i < 8; ++i) values[c][i] *= factor * other[i];
    out[first + index] = pack(values[c]);
  }
}
