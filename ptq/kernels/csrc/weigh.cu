// out[stack, M, K] = (x / column_divisors[stack, K] - other) * token_weights. Any but x may be null. A thread takes 8 values.

extern "C" __global__ void __launch_bounds__(THREADS)
    weigh(const uint4* x, const float4* column_divisors, const uint4* other, const float* token_weights, uint4* out, int M, int K) {
  const int token = blockIdx.x, chunk = blockIdx.y * THREADS + threadIdx.x;
  if (chunk >= K / 8) return;
  const u64 index = u64(token) * (K / 8) + chunk;
  float values[8], others[8];
  unpack(x[index], values);
  unpack(other ? other[index] : uint4{}, others);
  const float4 ones = {1.f, 1.f, 1.f, 1.f};
  const int first = 2 * (token / M * (K / 8) + chunk);
  const float4 low = column_divisors ? column_divisors[first] : ones, high = column_divisors ? column_divisors[first + 1] : ones;
  const float divisors[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  const float weight = token_weights ? token_weights[token] : 1.f;
  UNROLL for (int i = 0; i < 8; ++i) values[i] = (__fdividef(values[i], divisors[i]) - others[i]) * weight;
  out[index] = pack(values);
}
