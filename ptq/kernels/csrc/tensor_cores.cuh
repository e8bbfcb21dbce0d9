// sums[16 rows of each warp x WIDTH tokens] += weights in registers * activations in shared memory, over
// COUNT slices of a tile from the `first`.
// With WARPGROUPS, four warps do that together and in the background. EMULATE_FP8 is for GPUs without FP8.

#if X_BITS == 8 && !X_FLOAT
using Sum = int;
#define SUM "+r"
#define X_TYPE "s8"
#define W_TYPE "s8"
#define SUM_TYPE "s32"
#define FACTORS ""
#else
using Sum = float;
#define SUM "+f"
#define SUM_TYPE "f32"
#if X_BITS == 16
#define X_TYPE HALF
#define W_TYPE HALF
#define FACTORS ", 1, 1, 0"
#else
#define X_TYPE "e4m3"
#define FACTORS ", 1, 1"
#if EXPONENT_BITS == 5
#define W_TYPE "e5m2"
#else
#define W_TYPE "e4m3"
#endif
#endif
#endif

#if X_BITS == 16
#define DEPTH "k16"
#else
#define DEPTH "k32"
#endif

#define SUMS_4(i) SUM(sums[i]), SUM(sums[i + 1]), SUM(sums[i + 2]), SUM(sums[i + 3])
#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 4)
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 8)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 32)
#define NAMES_4 "%0,%1,%2,%3"
#define NAMES_8 NAMES_4 ",%4,%5,%6,%7"
#define NAMES_16 NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_32 NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_64 \
  NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"

#if WARPGROUPS

#ifdef X_IN_REGISTERS  // and the weights in shared memory
#define OPERAND_TYPES "." X_TYPE "." W_TYPE
#else
#define OPERAND_TYPES "." W_TYPE "." X_TYPE
#endif

constexpr float FP8_EMULATION_FACTOR = 1.f;

// Rows of 128 bytes, swizzled, with 1,024 bytes from one set of eight to the next.
INLINE u64 describe(u32 tile, int slice) { return u64(1) << 62 | u64(1024 >> 4) << 32 | ((tile & 0x3ffff) / 16 + 2 * slice); }

template <int WIDTH, int COUNT>
INLINE void multiply(Sum (&sums)[WIDTH / 2], const u32 (*w)[4], u32 tile, int first, bool accumulate) {
#define WGMMA(tokens, count, operands, flag)                                                                      \
  if constexpr (WIDTH == tokens)                                                                                  \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " flag ", 0; wgmma.mma_async.sync.aligned.m64n" #tokens DEPTH \
               "." SUM_TYPE OPERAND_TYPES " {" NAMES_##count "}, " operands ", add" FACTORS "; }"         \
               : SUMS_##count(0)                                                                                  \
               : "r"(w[s][0]), "r"(w[s][1]), "r"(w[s][2]), "r"(w[s][3]), "l"(describe(tile, first + s)), "r"(int(accumulate || s)))
  UNROLL for (int s = 0; s < COUNT; ++s) {
    WGMMA(8, 4, "{%4,%5,%6,%7}, %8", "%9");
    WGMMA(16, 8, "{%8,%9,%10,%11}, %12", "%13");
    WGMMA(32, 16, "{%16,%17,%18,%19}, %20", "%21");
    WGMMA(64, 32, "{%32,%33,%34,%35}, %36", "%37");
    WGMMA(128, 64, "{%64,%65,%66,%67}, %68", "%69");
  }
}

INLINE void begin_mma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_mma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int STILL_PENDING>
INLINE void wait_for_mma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_PENDING) : "memory");
}

#else

// Moving E4M3's bits into an fp16 divides it by 256; the epilogue makes up for that.
constexpr float FP8_EMULATION_FACTOR = !(X_BITS == 8 && X_FLOAT && EMULATE_FP8) ? 1.f : EXPONENT_BITS == 5 ? 256.f : 65536.f;

INLINE u32 fp8_to_half(u32 bytes, int odd, bool is_e5m2) {
  const u32 high = (odd ? bytes : bytes << 8) & 0xff00ff00;
  return is_e5m2 ? high : (high & 0x80008000) | (high & 0x7f007f00) >> 1;
}

template <int WIDTH, int COUNT>
INLINE void multiply(Sum (&sums)[WIDTH / 2], const u32 (*w)[4], u32 tile, int first, bool accumulate) {
  UNROLL for (int i = 0; i < WIDTH / 2; ++i) sums[i] = accumulate ? sums[i] : 0;
  u32 x[4];  // two slices of eight tokens
  UNROLL for (int pair = 0; pair < COUNT; pair += 2) UNROLL for (int i = 0; i < WIDTH / 2; i += 4) UNROLL for (int s = pair; s < min(pair + 2, COUNT); ++s) {
    if (s == pair)
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                   : "r"(tile + 256 * i + swizzled(threadIdx.x % 8, (2 * (first + s) + threadIdx.x / 8 % 4) % 8)) : "memory");
#define MMA(kind, W, X)                                                                      \
  asm("mma.sync.aligned.m16n8" kind " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : SUMS_4(i) : "r"(W(w[s][0])), "r"(W(w[s][1])), "r"(W(w[s][2])), "r"(W(w[s][3])), "r"(X(x[s % 2 * 2])), "r"(X(x[s % 2 * 2 + 1])))
#if X_BITS == 8 && X_FLOAT && EMULATE_FP8
    UNROLL for (int odd = 0; odd < 2; ++odd) {
      auto weights = [&](u32 bytes) { return fp8_to_half(bytes, odd, EXPONENT_BITS == 5); };
      auto inputs = [&](u32 bytes) { return fp8_to_half(bytes, odd, false); };
      MMA("k16.row.col.f32.f16.f16.f32", weights, inputs);
    }
#else
    MMA(DEPTH ".row.col." SUM_TYPE "." W_TYPE "." X_TYPE "." SUM_TYPE, , );
#endif
  }
}

INLINE void begin_mma() {}
INLINE void commit_mma() {}
template <int>
INLINE void wait_for_mma() {}

#endif

// Keeps the compiler from moving work on these registers across a wait or a fence.
template <int COUNT>
INLINE void pin(Sum (&sums)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; ++i) asm volatile("" : SUM(sums[i])::"memory");
}
