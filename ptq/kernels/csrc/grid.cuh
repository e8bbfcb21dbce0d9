// formats/grid.py for the solver's kernels.
//
// EXPONENT_BITS (0 for integers), MANTISSA_BITS   a code          ZEROS, SIGNED   with zero points, signed scales
// SCALE_MANTISSA, SCALE_EXPONENT                  a stored scale's bits, and the exponent of its smallest normal
// LEVEL_BYTES_LOW, LEVEL_BYTES_HIGH               if defined, the only 16 codes, as signed bytes
// OFFSETS                                         the zero points stand for stored offsets
// HIGHEST_MULTIPLE                                if not 0, scales and offsets are whole multiples of their units

// Adding a number whose last place is one step rounds to that step, ties to even.
template <int MANTISSA>
INLINE float nearest_float(float value, float smallest_normal) {
  const float binade = fmaxf(__uint_as_float(__float_as_uint(value) & 0x7f800000), smallest_normal);
  const float large = binade * (0x1.8p23f / (1 << MANTISSA));
  return __fsub_rn(__fadd_rn(value, large), large);
}

#ifdef LEVEL_BYTES_LOW
INLINE float level(int index) {
  const long long bytes = index < 8 ? LEVEL_BYTES_LOW : LEVEL_BYTES_HIGH;
  return static_cast<signed char>(bytes >> 8 * (index % 8));
}
#endif

INLINE float nearest_code(float value, float lowest, float highest) {
#ifdef LEVEL_BYTES_LOW
  float code = level(0);
  UNROLL for (int i = 1; i < 16; ++i) code = value > (level(i - 1) + level(i)) / 2 ? level(i) : code;
  return code;
#elif EXPONENT_BITS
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

INLINE float snap_scale(float scale, float unit, float largest) {
  if (!HIGHEST_MULTIPLE) return snap_scale(scale, largest);
  return copysignf(fminf(fmaxf(rintf(fabsf(scale) / unit), 1.f), HIGHEST_MULTIPLE) * unit, scale);
}

INLINE float snap_offset(float offset, float unit, float largest) {
  if (!HIGHEST_MULTIPLE) return snap_scale(offset, largest);
  return fminf(rintf(offset / unit), HIGHEST_MULTIPLE) * unit;
}

// The scale (x) and zero point (y) whose grid spans low..high, where low <= 0 <= high.
// `units` are those of the scale and of the offset.
INLINE float2 compute_qparams(float low, float high, float2 units, float lowest, float highest, float largest_scale) {
  if (OFFSETS) {
    const float offset = snap_offset(fabsf(low), units.y, largest_scale);
    const float scale = snap_scale((high + offset) / (highest - lowest), units.x, largest_scale);
    return {scale, lowest + offset / scale};
  }
  const float reach = ZEROS ? fabsf(high - low) : 2 * fabsf(fmaxf(high, -low));
  const float exact = SIGNED ? (high > -low ? high : low) / lowest : reach / (highest - lowest);
  const float scale = snap_scale(exact, units.x, largest_scale);
  return {scale, ZEROS ? nearest_code(lowest - low / scale, lowest, highest) : 0.f};
}
#endif
