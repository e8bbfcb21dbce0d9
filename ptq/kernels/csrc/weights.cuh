// Packed weights, and how a thread turns them into its share of a tensor core's operand.
//
// BITS, EXPONENT_BITS (0 for integers)   a code         X_BITS, X_FLOAT   the activations that it meets
// RUN     columns that share a range: 8 to 128, or 0 if the epilogue has a scale for the whole row
// ZEROS   with zero points: the weights' beside 16-bit activations, else the activations'
//
// A Piece is 128 rows by 128 columns. Lane 4g + t of warp w holds its rows 16w + 2g and 16w + 2g + 1,
// which mma takes for its rows g and g + 8, so that a thread's outputs are neighbours. A slice is the
// depth of one product: 32 bytes of activations. layout.py puts the codes in the order of mma's registers.

constexpr int SIDE = 128, WARPS = 8, SLICES = SIDE * X_BITS / 256, RUNS = RUN ? SIDE / RUN : 0;
constexpr int VECTOR = BITS % 4 == 0 ? 4 : BITS % 2 == 0 ? 2 : 1;  // words per load
constexpr int LOADS = BITS / VECTOR;

using Operand = u32[4];

struct alignas(4 * VECTOR) Words {
  u32 word[VECTOR];
};

// For a thread's two rows.
#if X_BITS == 8
using Range = float2;
#else
struct alignas(ZEROS ? 8 : 4) Range {
  u32 scales;
#if ZEROS
  u32 zeros;
#endif
};
#endif

struct Piece {
  Words codes[2][LOADS][32 * WARPS];  // by halves of the columns; but 8 bits that meet 8 are plain rows, swizzled
#if RUN
  Range ranges[RUNS][8 * WARPS];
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

// The pair's codes minus the zero point, exactly.
INLINE u32 levels(const Words (&codes)[LOADS], int pair, u32 zero) {
#if EXPONENT_BITS
  constexpr int mantissa = BITS - 1 - EXPONENT_BITS, bias = (1 << (EXPONENT_BITS - 1)) - 1;
  constexpr int place = MANTISSA - mantissa;
  constexpr u32 magnitudes = both((1 << (BITS - 1)) - 1) << place;
  u32 small;
  if constexpr (place + BITS <= 16 - BITS) {
    // One product makes two copies of a code: one lies right for the magnitude, and one for the sign.
    const int offset = BITS == 4 ? pair % 2 * 4 : 0;
    const u32 code = fields(codes, pair - offset / 4) & both((1 << BITS) - 1) << offset;
    small = code * ((1 << place | 1 << (16 - BITS)) >> offset) & (SIGNS | magnitudes);
  } else {
    const u32 code = fields(codes, pair);
    small = mask_or(code << (16 - BITS), SIGNS, code << place & magnitudes);
  }
  return fma_halves(small, power_of_two(BIAS - bias), SIGNS);
#elif BITS == 1
  return mask_or(~fields(codes, pair) << 15, SIGNS, ONE);
#else
  // Codes are stored with 2^(BITS-1) added.
  if constexpr (BITS > MANTISSA) {
    // The top bit does not fit in bf16's mantissa: take 256 off where it is clear, else 128.
    const u32 code = fields(codes, pair), offset = mask_or(~code, both(0x80), UNITS | SIGNS);
    const u32 level = fma_halves(mask_or(code, both(0x7f), UNITS), ONE, offset);
    return ZEROS ? fma_halves(zero, ONE | SIGNS, level) : level;
  } else {
    constexpr u32 offset = SIGNS | UNITS | both(1 << (BITS - 1));
    const u32 shift = ZEROS ? fma_halves(zero, ONE | SIGNS, offset) : offset;
    return fma_halves(mask_or(fields(codes, pair), both((1 << BITS) - 1), UNITS), ONE, shift);
  }
#endif
}

// The weights are rounded just as a dense copy of them would be.
INLINE void decode(Operand* slices, const Piece& piece, int half) {
  Words codes[LOADS];
  UNROLL for (int i = 0; i < LOADS; ++i) codes[i] = piece.codes[half][i][threadIdx.x];
  UNROLL for (int pair = 0; pair < 16; ++pair) {
    const Range range = piece.ranges[(64 * half + pair / 2 * 8) / RUN][threadIdx.x / 4];
    const u32 selector = pair % 2 ? 0x3232 : 0x1010;
#if ZEROS
    const u32 zero = __byte_perm(range.zeros, 0, selector);
#else
    const u32 zero = 0;
#endif
    slices[pair / 4][pair % 4] = fma_halves(levels(codes, pair, zero), __byte_perm(range.scales, 0, selector), SIGNS);
  }
}

#elif BITS == 8

INLINE void decode(Operand* slices, const Piece& piece, int half) {
  const int lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16 + lane % 8 * 2 + lane / 8 % 2;
  UNROLL for (int i = 0; i < 2; ++i)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(slices[i][0]), "=r"(slices[i][1]), "=r"(slices[i][2]), "=r"(slices[i][3])
                 : "r"(shared_address(&piece) + swizzled(row, 4 * half + 2 * i + lane / 16)) : "memory");
}

#else

// Four bits become eight: E4M3 by table, or INT8 at 16 times their value, which the scales make up for.
INLINE void decode(Operand* slices, const Piece& piece, int half) {
  const Words codes = piece.codes[half][0][threadIdx.x];
  UNROLL for (int i = 0; i < 8; ++i) {
    const u32 word = codes.word[i / 2];
#if X_FLOAT
    const int shift = 16 * (i % 2);
    const u32 sizes = (word & 0x77777777) >> shift, sides = mask_or(word >> 1, 0x44444444, 0x32103210) >> shift;
    auto pick = [](u32 low, u32 high, u32 selectors) {
      asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
      return low;
    };
    slices[i / 4][i % 4] = pick(pick(0xcaccced0, 0xb8c0c4c8, sizes), pick(0x44403800, 0x4e4c4a48, sizes), sides);
#else
    asm("lop3.b32 %0, %1, 0xf0f0f0f0, %2, 0x6a;" : "=r"(slices[i / 4][i % 4]) : "r"(i % 2 ? word : word << 4), "r"(0x80808080));
#endif
  }
}

#endif
