// formats/grid.py for the solver's kernels.
//
// EXPONENT_BITS (0 for integers), MANTISSA_BITS   a code          ZEROS, SIGNED   with zero points, signed scales
// SCALE_MANTISSA, SCALE_EXPONENT                  a stored scale's bits, and the exponent of its smallest normal

// Adding a number whose last place is one step rounds to that step, ties to even.
template <int MANTISSA>
INLINE float nearest_float(float value, float smallest_normal) {
  const float binade = fmaxf(__uint_as_float(__float_as_uint(value) & 0x7f800000), smallest_normal);
  const float large = binade * (0x1.8p23f / (1 << MANTISSA));
  return __fsub_rn(__fadd_rn(value, large), large);
}

INLINE float nearest_code(float value, float lowest, float highest) {
#if EXPONENT_BITS
  return nearest_float<MANTISSA_BITS>(fminf(fmaxf(value, lowest), highest), 4.f / (1 << (1 << (EXPONENT_BITS - 1))));
#elif MANTISSA_BITS
  return __fsub_rn(__fadd_rn(fminf(fmaxf(value, lowest), highest), 0x1.8p23f), 0x1.8p23f);
#else
  return copysignf(1.f, value);
#endif
}

#ifdef SCALE_MANTISSA
INLINE float snap_scale(float scale, float largest) {
  if (SCALE_MANTISSA == 0) return __uint_as_float((__float_as_uint(fmaxf(scale * (6.f / 7), 0x1p-60f)) + 0x7fffff) & 0x7f800000);
  const float normal = __uint_as_float((127 + SCALE_EXPONENT) << 23);
  const float size = fminf(fmaxf(fabsf(scale), fmaxf(normal / (1 << SCALE_MANTISSA), 0x1p-60f)), largest);
  return copysignf(SCALE_MANTISSA == 23 ? size : nearest_float<SCALE_MANTISSA>(size, normal), scale);
}

// The scale (x) and zero point (y) whose grid spans low..high, where low <= 0 <= high.
INLINE float2 compute_qparams(float low, float high, float lowest, float highest, float largest_scale) {
  const float reach = ZEROS ? fabsf(high - low) : 2 * fabsf(fmaxf(high, -low));
  const float scale = snap_scale(SIGNED ? (high > -low ? high : low) / lowest : reach / (highest - lowest), largest_scale);
  return {scale, ZEROS ? nearest_code(lowest - low / scale, lowest, highest) : 0.f};
}
#endif
