// out[M, N] = x[M, K] * W[N, K]^T + bias, both in 8 bits, on any card from SM80.
//
// EXPONENT_BITS   of the weights: 0 for INT8 on both sides, else x is E4M3
// GROUP           columns to a weight scale, 0 for a whole row; with X_GROUPS x has the same groups
// ZEROS           x has zero points          EMULATE_FP8   widen to fp16, for cards without FP8
// A block computes ROWS x TOKENS. Its warps are ROW_WARPS x TOKEN_WARPS x K_WARPS, and each takes
// SLICE columns of a stage. Scales are [group][row] and [group][token].
// W is mma's larger operand, so that as few as 8 tokens fill the other.

constexpr int THREADS = 32 * ROW_WARPS * TOKEN_WARPS * K_WARPS, DEPTH = SLICE * K_WARPS;
constexpr int ROW_TILES = ROWS / ROW_WARPS / 16, TOKEN_TILES = TOKENS / TOKEN_WARPS / 8;
constexpr int PITCH = DEPTH + 16;  // the padding spreads ldmatrix over the banks
constexpr int RUN = GROUP % SLICE ? 32 : SLICE;  // columns that certainly share their scales

#if EXPONENT_BITS
using Sum = float;
#else
using Sum = int;
#endif
#if GROUP
using Total = float;
#else
using Total = Sum;
#endif

// Moving E4M3's bits into an fp16 divides it by 256; the epilogue makes up for that.
constexpr float WIDENING = !(EXPONENT_BITS && EMULATE_FP8) ? 1.f : EXPONENT_BITS == 4 ? 65536.f : 256.f;

template <int EXPONENT>
INLINE u32 widen(u32 bytes, int odd) {
  const u32 high = (odd ? bytes : bytes << 8) & 0xff00ff00;
  return EXPONENT == 5 ? high : (high & 0x80008000) | (high & 0x7f007f00) >> 1;
}

INLINE void mma(Sum (&sums)[4], const u32 (&a)[4], const u32 (&b)[2]) {
#define MMA(shape, kind, ...)                                                                 \
  asm("mma.sync.aligned." shape " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"      \
      : kind(sums[0]), kind(sums[1]), kind(sums[2]), kind(sums[3]) : __VA_ARGS__)
#define OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1])
#if EXPONENT_BITS == 0
  MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r", OPERANDS);
#elif EMULATE_FP8
  UNROLL for (int odd = 0; odd < 2; ++odd)
    MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f", "r"(widen<EXPONENT_BITS>(a[0], odd)),
        "r"(widen<EXPONENT_BITS>(a[1], odd)), "r"(widen<EXPONENT_BITS>(a[2], odd)),
        "r"(widen<EXPONENT_BITS>(a[3], odd)), "r"(widen<4>(b[0], odd)), "r"(widen<4>(b[1], odd)));
#elif EXPONENT_BITS == 4
  MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f", OPERANDS);
#else
  MMA("m16n8k32.row.col.f32.e5m2.e4m3.f32", "+f", OPERANDS);
#endif
}

template <int COUNT>
INLINE void fetch(u8 (*to)[PITCH], const u8* from, int first, int limit, int column, int K) {
  constexpr int PIECES = DEPTH / 16;
  UNROLL for (int i = 0; i < (COUNT * PIECES + THREADS - 1) / THREADS; ++i) {
    const int index = i * THREADS + threadIdx.x, row = index / PIECES, k = 16 * (index % PIECES);
    const bool valid = first + row < limit && column + k < K;
    if (row < COUNT) copy_async<16>(&to[row][k], from + (valid ? u64(first + row) * K + column + k : 0), valid);
  }
}

struct Stage {
  u8 w[ROWS][PITCH], x[TOKENS][PITCH];
};

extern "C" __global__ void __launch_bounds__(THREADS)
    eight_bit(const u8* x, const u8* w, const float* x_scales, const float* x_zeros, const float* w_scales,
              const int* w_sums, const u16* bias, u16* out, int M, int N, int K) {
  extern __shared__ uint4 shared[];
  Stage* stages = reinterpret_cast<Stage*>(shared);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, g = lane / 4, t = lane % 4;
  const int row0 = warp % ROW_WARPS * 16 * ROW_TILES, token0 = warp / ROW_WARPS % TOKEN_WARPS * 8 * TOKEN_TILES;
  const int share = warp / (ROW_WARPS * TOKEN_WARPS);
  const int first_token = TOKENS * blockIdx.x, first_row = ROWS * blockIdx.y;

  UNROLL for (int s = 0; s < STAGES - 1; ++s) fetch<ROWS>(stages[s].w, w, first_row, N, s * DEPTH, K);
  wait_for_inputs();
  UNROLL for (int s = 0; s < STAGES - 1; ++s) {
    fetch<TOKENS>(stages[s].x, x, first_token, M, s * DEPTH, K);
    commit_copies();
  }

  Total totals[ROW_TILES][TOKEN_TILES][4] = {};
  for (int step = 0; step * DEPTH < K; ++step) {
#if GROUP
    // Asked for ahead of the wait, so that they have arrived by the time they are needed.
    float row_scales[SLICE / RUN][ROW_TILES][2], token_scales[SLICE / RUN][TOKEN_TILES][2];
    UNROLL for (int run = 0; run < SLICE / RUN; ++run) UNROLL for (int i = 0; i < 2; ++i) {
      const u64 group = min(step * DEPTH + share * SLICE + run * RUN, K - 1) / GROUP;
      UNROLL for (int r = 0; r < ROW_TILES; ++r)
        row_scales[run][r][i] = w_scales[group * N + min(first_row + row0 + 16 * r + 8 * i + g, N - 1)];
      UNROLL for (int m = 0; m < TOKEN_TILES; ++m)
        token_scales[run][m][i] = X_GROUPS ? x_scales[group * M + min(first_token + token0 + 8 * m + 2 * t + i, M - 1)] : 1.f;
    }
#endif
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    const int ahead = step + STAGES - 1;
    if (ahead * DEPTH < K) {
      fetch<ROWS>(stages[ahead % STAGES].w, w, first_row, N, ahead * DEPTH, K);
      fetch<TOKENS>(stages[ahead % STAGES].x, x, first_token, M, ahead * DEPTH, K);
    }
    commit_copies();

    const Stage& stage = stages[step % STAGES];
    UNROLL for (int run = 0; run < SLICE / RUN; ++run) {
#if GROUP
      Sum sums[ROW_TILES][TOKEN_TILES][4] = {};
#else
      auto& sums = totals;
#endif
      UNROLL for (int offset = 0; offset < RUN; offset += 32) {
        const int k = share * SLICE + run * RUN + offset;
        u32 a[ROW_TILES][4], b[TOKEN_TILES][2];
        UNROLL for (int r = 0; r < ROW_TILES; ++r)
          asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                       : "=r"(a[r][0]), "=r"(a[r][1]), "=r"(a[r][2]), "=r"(a[r][3])
                       : "r"(shared_address(&stage.w[row0 + 16 * r + lane % 16][k + 16 * (lane / 16)])));
        UNROLL for (int m = 0; m < TOKEN_TILES; ++m)
          asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
                       : "=r"(b[m][0]), "=r"(b[m][1])
                       : "r"(shared_address(&stage.x[token0 + 8 * m + lane % 8][k + 16 * (lane / 8 % 2)])));
        UNROLL for (int r = 0; r < ROW_TILES; ++r) UNROLL for (int m = 0; m < TOKEN_TILES; ++m) mma(sums[r][m], a[r], b[m]);
      }
#if GROUP
      UNROLL for (int r = 0; r < ROW_TILES; ++r) UNROLL for (int m = 0; m < TOKEN_TILES; ++m)
        UNROLL for (int i = 0; i < 4; ++i)
          totals[r][m][i] += float(sums[r][m][i]) * (row_scales[run][r][i / 2] * token_scales[run][m][i % 2]);
#endif
    }
  }

  // The warps' shares of K are added in a fixed order, so results repeat.
  wait_for_copies<0>();
  __syncthreads();
  auto shares = reinterpret_cast<Total(*)[TOKENS][ROWS + 4]>(shared);
  UNROLL for (int r = 0; r < ROW_TILES; ++r) UNROLL for (int m = 0; m < TOKEN_TILES; ++m)
    UNROLL for (int i = 0; i < 4; ++i)
      shares[share][token0 + 8 * m + 2 * t + i % 2][row0 + 16 * r + 8 * (i / 2) + g] = totals[r][m][i];
  __syncthreads();
  for (int index = threadIdx.x; index < min(TOKENS, M - first_token) * ROWS; index += THREADS) {
    const int token = first_token + index / ROWS, n = first_row + index % ROWS;
    if (n >= N) continue;
    Total total = 0;
    UNROLL for (int s = 0; s < K_WARPS; ++s) total += shares[s][index / ROWS][index % ROWS];
    if (ZEROS) total -= int(x_zeros[token]) * w_sums[n];
    const float scale = (GROUP ? 1.f : w_scales[n]) * (X_GROUPS ? 1.f : x_scales[token]) * WIDENING;
    out[u64(token) * N + n] = to_half(float(total) * scale + (bias ? to_float(bias[n]) : 0.f));
  }
}
