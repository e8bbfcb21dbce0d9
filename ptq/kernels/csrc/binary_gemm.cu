// out[M, N] = x[M, K] * W[N, K]^T + bias, where both sides are +1 or -1: K, less twice the number of bits that differ.
//
// A weight tile is 128 rows of 128 bits. A warp takes 16 rows by OCTETS of 8 tokens, four tiles at a time.
// Bits past K are clear on both sides, and so never differ.

constexpr int SIDE = 128, WARPS = 4;

INLINE void count_differing(int (&counts)[4], uint2 row, uint2 later_row, uint2 token) {
  asm("mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.xor.popc {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(counts[0]), "+r"(counts[1]), "+r"(counts[2]), "+r"(counts[3])
      : "r"(row.x), "r"(later_row.x), "r"(row.y), "r"(later_row.y), "r"(token.x), "r"(token.y));
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    binary_gemm(const uint4* x, const float* x_scales, const uint4* tiles, const float* row_scales, const u16* bias, u16* out,
                int M, int N, int K) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, steps = (K + SIDE - 1) / SIDE;
  const int row = 16 * (WARPS * blockIdx.y + threadIdx.x / 32) + g, first_token = 8 * OCTETS * blockIdx.x;
  tiles += u64(row / SIDE) * steps * SIDE + row % SIDE;
  wait_for_inputs();

  int counts[OCTETS][4] = {};
  _Pragma("unroll 4") for (int base = 0; base < steps; base += 4) {
    const int step = base + t;
    const uint4 w = step < steps ? tiles[step * SIDE] : uint4{}, later = step < steps ? tiles[step * SIDE + 8] : uint4{};
    UNROLL for (int j = 0; j < OCTETS; ++j) {
      const uint4 bits = step < steps ? x[u64(min(first_token + 8 * j + g, M - 1)) * steps + step] : uint4{};
      count_differing(counts[j], {w.x, w.y}, {later.x, later.y}, {bits.x, bits.y});
      count_differing(counts[j], {w.z, w.w}, {later.z, later.w}, {bits.z, bits.w});
    }
  }
  UNROLL for (int j = 0; j < OCTETS; ++j) UNROLL for (int i = 0; i < 4; ++i) {
    const int token = first_token + 8 * j + 2 * t + i % 2, n = row + 8 * (i / 2);
    if (token < M && n < N)
      out[u64(token) * N + n] = to_half((K - 2 * counts[j][i]) * (row_scales[n] * x_scales[token]) + (bias ? to_float(bias[n]) : 0.f));
  }
}
