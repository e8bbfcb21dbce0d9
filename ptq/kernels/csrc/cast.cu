// Quantize x[M, K] to 8 bits in one pass, a block to a token.
//
// FLOAT    E4M3, else INT8          GROUP    values to a scale; 0 for the whole token
// STATIC   use the stored range     ZEROS    with a zero point
// THREADS hold CHUNKS of 8 values each, which together cover a token.
// EMULATE_FP8 is for GPUs that cannot convert to E4M3.

constexpr float LOWEST = FLOAT ? -448.f : -128.f, HIGHEST = FLOAT ? 448.f : 127.f;
constexpr float SMALLEST_SCALE = 0x1p-60f;

INLINE u32 to_e4m3(float value) {
  const float magnitude = fminf(fabsf(value), HIGHEST);
  // Adding a number whose last place is E4M3's step rounds to that step, ties to even.
  const float large = fmaxf(__uint_as_float(__float_as_uint(magnitude) & 0x7f800000), 0x1p-6f) * 0x1p20f;
  const float rounded = __fsub_rn(__fadd_rn(magnitude, large), large);
  return __float_as_uint(rounded * 0x1p-120f) >> 20 | (__float_as_uint(value) >> 24 & 0x80);
}

INLINE u32 to_codes(const float* values) {
  u32 word = 0;
#if FLOAT && EMULATE_FP8
  UNROLL for (int i = 0; i < 4; ++i) word |= to_e4m3(values[i]) << 8 * i;
#elif FLOAT
  UNROLL for (int i = 0; i < 4; i += 2) {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(values[i + 1]), "f"(values[i]));
    word |= u32(pair) << 8 * i;
  }
#else
  UNROLL for (int i = 2; i >= 0; i -= 2)
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;"
        : "+r"(word)
        : "r"(__float2int_rn(values[i + 1])), "r"(__float2int_rn(values[i])));
#endif
  return word;
}

// Unlike fmaxf this keeps a NaN, which then reaches the output through the scale.
INLINE float larger(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// How far values reach below and above zero.
struct Reach {
  float below = 0.f, above = 0.f;

  INLINE void include(float other_below, float other_above) {
    above = larger(above, ZEROS ? other_above : larger(other_below, other_above));
    if (ZEROS) below = larger(below, other_below);
  }
  INLINE void share(int lanes) {
    UNROLL for (int step = lanes / 2; step; step /= 2)
      include(ZEROS ? __shfl_xor_sync(WHOLE_WARP, below, step) : 0.f, __shfl_xor_sync(WHOLE_WARP, above, step));
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    cast(const uint4* x, const float* stored_scale, const float* stored_zero, uint2* codes, float* scales, float* zeros,
         int M, int K) {
  const int token = blockIdx.x, count = K / 8;
  wait_for_inputs();
  uint4 chunks[CHUNKS];
  UNROLL for (int c = 0; c < CHUNKS; ++c) {
    const int index = c * THREADS + threadIdx.x;
    chunks[c] = index < count ? x[u64(token) * count + index] : uint4{};
  }

  float values[8], scale, zero = 0.f;
  auto compute_qparams = [&](const Reach& reach) {
    scale = larger((ZEROS ? reach.above + reach.below : 2.f * reach.above) / (HIGHEST - LOWEST), SMALLEST_SCALE);
    if (ZEROS) zero = rintf(fminf(LOWEST + reach.below / scale, HIGHEST));
  };
#if STATIC
  scale = *stored_scale;
  if (ZEROS) zero = *stored_zero;
#elif GROUP == 0
  __shared__ float2 by_warp[THREADS / 32];
  Reach reach;
  UNROLL for (int c = 0; c < CHUNKS; ++c) {
    unpack(chunks[c], values);
    UNROLL for (int i = 0; i < 8; ++i) reach.include(-values[i], values[i]);
  }
  reach.share(32);
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = {reach.below, reach.above};
  __syncthreads();
  UNROLL for (int w = 0; w < THREADS / 32; ++w) reach.include(by_warp[w].x, by_warp[w].y);
  compute_qparams(reach);
#endif
  if (GROUP == 0 && threadIdx.x == 0) {
    scales[token] = scale;
    if (ZEROS) zeros[token] = zero;
  }

  UNROLL for (int c = 0; c < CHUNKS; ++c) {
    const int index = c * THREADS + threadIdx.x;
    unpack(chunks[c], values);
#if GROUP
    Reach reach;
    UNROLL for (int i = 0; i < 8; ++i) reach.include(-values[i], values[i]);
    reach.share(GROUP / 8);
    compute_qparams(reach);
    if (index < count && index % (GROUP / 8) == 0) scales[u64(index / (GROUP / 8)) * M + token] = scale;
#endif
    const float inverse = 1.f / scale;
    UNROLL for (int i = 0; i < 8; ++i) {
      const float quotient = values[i] * inverse;  // one correction makes this the true quotient
      values[i] = fmaf(fmaf(-quotient, scale, values[i]), inverse, quotient);
      if (ZEROS) values[i] += zero;
    }
    if (index < count) codes[u64(token) * count + index] = {to_codes(values), to_codes(values + 4)};
  }
}
