// Packed weights, and how a thread turns them into its share of a tensor core's operand.
//
// BITS, EXPONENT_BITS (0 for integers)   a code         X_BITS, X_FLOAT   the activations that it meets
// RUN     columns that share a scale: 8 to 128, or 0 if the epilogue has a scale for the whole row
// ZEROS   with zero points: the weights' beside 16-bit activations, else the activations'
//
// A WeightTile is 128 rows by 128 columns. Lane 4g + t of warp w holds its rows 16w + 2g and 16w + 2g + 1,
// which mma takes for its rows g and g + 8, so that a thread's outputs are neighbours. A slice is the
// depth of one mma: 32 bytes of activations. layout.py puts the codes in the order of mma's registers.

constexpr int SIDE = 128, WARPS = 8, SLICES = SIDE * X_BITS / 256, RUNS = RUN ? SIDE / RUN : 0;
constexpr int VECTOR = BITS % 4 == 0 ? 4 : BITS % 2 == 0 ? 2 : 1;  // words per load
constexpr int LOADS = BITS / VECTOR;

// Codes in a bfloat16's low bits are subnormal numbers, and one fma both scales and centres them. The
// factor for that would overflow, so the weights come out SHRINKAGE times too small.
#define ONE_FMA (X_BITS == 16 && BF16 && !ZEROS && BITS > 1)
constexpr int SHRINK_EXPONENT = ONE_FMA ? 32 : 0;
constexpr float SHRINKAGE = 1ull << SHRINK_EXPONENT;

// NVFP4 has so many scales that their bytes slow it down. Each keeps one byte, and the epilogue has the global scale.
#define BYTE_SCALES (ONE_FMA && EXPONENT_BITS && BITS == 4 && RUN == 16)

using Operand = u32[4];

struct alignas(4 * VECTOR) Words {
  u32 word[VECTOR];
};

// For a thread's two rows.
#if X_BITS == 8
using QParams = float2;
#else
struct alignas(ZEROS ? 8 : 4) QParams {
  u32 scales;
#if ZEROS
  u32 zeros;
#endif
};
#endif

struct WeightTile {
  Words codes[2][LOADS][32 * WARPS];  // by halves of the columns; but 8 bits that meet 8 are plain rows, swizzled
#if BYTE_SCALES
  uint2 scales[2][8 * WARPS];  // by halves; a word has two runs, the second rotated by a byte
#elif RUN
  QParams qparams[RUNS][8 * WARPS];
#endif
};

INLINE u32 mask_or(u32 value, u32 mask, u32 other) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(value), "r"(mask), "r"(other));
  return result;
}

#if X_BITS == 16

__device__ constexpr u32 both(u32 half) { return half * 0x10001u; }
constexpr int MANTISSA = BF16 ? 7 : 10, BIAS = BF16 ? 127 : 15;
__device__ constexpr u32 power_of_two(int exponent) { return both((BIAS + exponent) << MANTISSA); }
constexpr u32 SIGNS = both(0x8000), ONE = power_of_two(0);
constexpr u32 UNITS = power_of_two(MANTISSA);  // from here up, the mantissa counts in ones

INLINE u32 times(u32 pair, u32 factors) { return fma_halves(pair, factors, SIGNS); }

// In this form the choice of a half costs no instruction.
INLINE u32 twice(u32 pair, int which) {
  u16 low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(which ? high : low));
  return pair;
}

// A pair of codes in the low BITS of each half, with litter above them. The pairs' first members form a
// bit stream through the low halves of the words, and the second members through the high halves.
INLINE u32 fields(const Words (&codes)[LOADS], int pair) {
  const int index = pair * BITS / 16, shift = pair * BITS % 16, here = 16 - shift;
  const u32 first = codes[index / VECTOR].word[index % VECTOR] >> shift;
  if (here >= BITS) return first;
  const u32 rest = codes[(index + 1) / VECTOR].word[(index + 1) % VECTOR] << here;
  const u32 mask = both((1 << here) - 1);
  return mask_or(first, mask, rest & ~mask);
}

// The pair's weights, rounded just as a dense copy of them would be.
INLINE u32 weights_of(const Words (&codes)[LOADS], int pair, QParams qparams) {
  constexpr u32 mask = both((1 << BITS) - 1);
  const int row = pair % 2;
#if EXPONENT_BITS && BITS == 4 && BF16
  // layout.py has spread a word's four pairs, so that three lie right once it is rotated, and the last once
  // it is multiplied. The scales already make up for the exponent's bias.
  const u32 word = codes[0].word[pair / 4];
  const u32 placed = pair % 4 < 3 ? __funnelshift_r(word, word, 3 * (pair % 4)) : (word & both(0x1b)) * (1 << 3 | 1 << 8 | 1 << 14);
  return times(placed & both(0x81c0), twice(qparams.scales, row));
#elif EXPONENT_BITS
  constexpr int place = MANTISSA - (BITS - 1 - EXPONENT_BITS), bias = (1 << (EXPONENT_BITS - 1)) - 1;
  constexpr u32 magnitudes = both((1 << (BITS - 1)) - 1) << place;
  u32 small;
  if constexpr (place + BITS <= 16 - BITS) {
    // One multiplication makes two copies of a code: one lies right for the magnitude, and one for the sign.
    small = (fields(codes, pair) & mask) * (1 << place | 1 << (16 - BITS)) & (SIGNS | magnitudes);
  } else {
    small = mask_or(fields(codes, pair) << (16 - BITS), SIGNS, fields(codes, pair) << place & magnitudes);
  }
  constexpr u32 factor = power_of_two(BIAS - bias - SHRINK_EXPONENT);
  return ONE_FMA ? times(small, twice(times(qparams.scales, factor), row)) : times(times(small, factor), twice(qparams.scales, row));
#elif BITS == 1
  return times(mask_or(~fields(codes, pair) << 15, SIGNS, ONE), twice(qparams.scales, row));
#elif ONE_FMA
  // Integers are stored with 2^(BITS-1) added. One that lies within a byte needs no shift of its own.
  const int index = pair * BITS / 16, shift = pair * BITS % 16, offset = shift % 8 + BITS <= 8 ? shift % 8 : 0;
  const u32 code = offset ? codes[index / VECTOR].word[index % VECTOR] >> (shift - offset) : fields(codes, pair);
  return fma_halves(code & mask << offset, twice(times(qparams.scales, power_of_two(133 - SHRINK_EXPONENT - offset)), row),
                    twice(times(qparams.scales, SIGNS | power_of_two(BITS - 1 - SHRINK_EXPONENT)), row));
#else
  const u32 code = fields(codes, pair);
#if ZEROS
  auto less_zero = [&](u32 value) { return fma_halves(twice(qparams.zeros, row), ONE | SIGNS, value); };
#else
  auto less_zero = [](u32 value) { return value; };
#endif
  // A top bit that does not fit in the mantissa takes 256 off where it is clear, else 128.
  const u32 level = BITS > MANTISSA
      ? less_zero(fma_halves(mask_or(code, both(0x7f), UNITS), ONE, mask_or(~code, both(0x80), UNITS | SIGNS)))
      : fma_halves(mask_or(code, mask, UNITS), ONE, less_zero(SIGNS | UNITS | both(1 << (BITS - 1))));
  return times(level, twice(qparams.scales, row));
#endif
}

INLINE QParams qparams_of(const WeightTile& weight_tile, int half, int column) {
#if BYTE_SCALES
  const uint2 words = weight_tile.scales[half][threadIdx.x / 4];
  const u32 word = column < 32 ? words.x : words.y;
  return {mask_or(__funnelshift_r(word, word, column / 16 % 2 * 8), both(0x0ff0), both(0x6000))};
#else
  return weight_tile.qparams[(64 * half + column) / RUN][threadIdx.x / 4];
#endif
}

INLINE void decode(Operand* slices, const WeightTile& weight_tile, int half) {
  Words codes[LOADS];
  UNROLL for (int i = 0; i < LOADS; ++i) codes[i] = weight_tile.codes[half][i][threadIdx.x];
  UNROLL for (int pair = 0; pair < 16; ++pair)
    slices[pair / 4][pair % 4] = weights_of(codes, pair, qparams_of(weight_tile, half, pair / 2 * 8));
}

#elif BITS == 8

INLINE void decode(Operand* slices, const WeightTile& weight_tile, int half) {
  const int lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16 + lane % 8 * 2 + lane / 8 % 2;
  UNROLL for (int i = 0; i < 2; ++i)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(slices[i][0]), "=r"(slices[i][1]), "=r"(slices[i][2]), "=r"(slices[i][3])
                 : "r"(shared_address(&weight_tile) + swizzled(row, 4 * half + 2 * i + lane / 16)) : "memory");
}

#else

#if X_FLOAT
// The codes -8 to -1 times 1 + i / 8, rounded to E4M3 as in formats/w4a8.py. A scale's lowest bits give i.
static __device__ const uint2 PRODUCTS[8] = {
    {0xcaccced0, 0xb8c0c4c8}, {0xcbced0d1, 0xb9c1c6c9}, {0xcccfd1d2, 0xbac2c7ca}, {0xced0d2d3, 0xbbc3c8cb},
    {0xcfd1d2d4, 0xbcc4c9cc}, {0xd0d2d3d5, 0xbdc5cacd}, {0xd1d2d4d6, 0xbec6cace}, {0xd1d3d5d7, 0xbfc7cbcf}};

INLINE uint2 negative_products(const WeightTile& weight_tile, int row) {
#if RUN == 128
  const QParams scales = weight_tile.qparams[0][threadIdx.x / 4];
  return __ldg(PRODUCTS + (__float_as_uint(row ? scales.y : scales.x) & 7));
#else
  return PRODUCTS[0];
#endif
}
#endif

// Codes become bytes: E4M3 by table, or INT8 with the code in its top bits, which the scales make up for.
INLINE void decode(Operand* slices, const WeightTile& weight_tile, int half) {
  const Words codes = weight_tile.codes[half][0][threadIdx.x];
  UNROLL for (int i = 0; i < 8; ++i) {
    constexpr int PER_BYTE = 8 / BITS;
    const u32 word = codes.word[i / PER_BYTE];
#if X_FLOAT
    const int shift = 16 * (i % 2);
    const u32 sizes = (word & 0x77777777) >> shift, sides = mask_or(word >> 1, 0x44444444, 0x32103210) >> shift;
    auto pick = [](u32 low, u32 high, u32 selectors) {
      asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
      return low;
    };
    const uint2 below = negative_products(weight_tile, i % 2);
    const uint2 above = {pick(below.x, below.y, 0x5670) & 0x7f7f7f00, pick(below.x, below.y, 0x1234) & 0x7f7f7f7f};
    slices[i / 4][i % 4] = pick(pick(below.x, below.y, sizes), pick(above.x, above.y, sizes), sides);
#else
    constexpr u32 TOP_BITS = u8(0xff00 >> BITS) * 0x01010101u;
    asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(slices[i / 4][i % 4])
        : "r"(word << BITS * (PER_BYTE - 1 - i % PER_BYTE)), "n"(TOP_BITS), "r"(0x80808080));
#endif
  }
}

#endif
