// out = silu(gates) * values, where each token of x has its gates and then its values. A thread takes 8 of each.

extern "C" __global__ void __launch_bounds__(THREADS) gate(const uint4* x, uint4* out, int size) {
  const int count = size / 8, index = blockIdx.y * THREADS + threadIdx.x;
  const u64 first = u64(blockIdx.x) * count;
  wait_for_inputs();
  if (index >= count) return;

  float gates[8], values[8];
  unpack(x[2 * first + index], gates);
  unpack(x[2 * first + count + index], values);
  UNROLL for (int i = 0; i < 8; ++i) values[i] *= silu(gates[i]);
  out[first + index] = pack(values);
}
