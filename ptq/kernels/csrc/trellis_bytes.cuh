// A warp's products of a trellis with up to four tokens, for mul1 at whole bits. No value is ever formed.
//
// A value is linear in the sum of its hash's four bytes. So the hash itself is an operand of an 8-bit product, and
// meets its input four times over. An input is two 8-bit digits, each in a column of its own.

#if BY_BYTES

constexpr int BITS = HALF_BITS / 2;
constexpr float LARGEST_INPUT = 16383.f;  // a run's sum then fits in 31 bits
constexpr float SLOPE = 0x1.bb8p-8f, INTERCEPT = 1024 * SLOPE - 0x1.4c4p3f;  // of a value, as in `values_of`

struct Inputs {
  uint4 digits[2 * TOKENS][RUNS * 32 + 4];  // each fills a word; the padding spreads the columns over the banks
  float2 terms[TOKENS][RUNS];               // that turn a run's integer sum into its share of the output

  // A lane has four of a run's mixed inputs.
  INLINE void keep(int token, int run, const float (&mixed)[4]) {
    const int lane = threadIdx.x % 32;
    u32 peak = 0;  // as bits, so that NaN wins
    UNROLL for (int i = 0; i < 4; ++i) peak = max(peak, __float_as_uint(fabsf(mixed[i])));
    const float step = __uint_as_float(__reduce_max_sync(WHOLE_WARP, peak)) * (1 / LARGEST_INPUT);
    u32 high[4], low[4];
    int total = 0;
    UNROLL for (int i = 0; i < 4; ++i) {
      const int level = __float2int_rn(__fdividef(mixed[i], step));
      low[i] = __byte_perm(level, 0, 0x0000);  // it is read as signed, so the high digit is rounded
      high[i] = __byte_perm(level + 128, 0, 0x1111);
      total += level;
    }
    const int place = 32 * run + lane / 16 * 16 + lane % 4 * 4 + lane / 4 % 4;  // four tiles take turns
    digits[2 * token][place] = {high[0], high[1], high[2], high[3]};
    digits[2 * token + 1][place] = {low[0], low[1], low[2], low[3]};
    terms[token][run] = {SLOPE * step, INTERCEPT * step * __reduce_add_sync(WHOLE_WARP, total)};
  }
};

// A lane has 32 positions of one ring: all inputs of two outputs. `words` start one ahead of its own.
INLINE u32 hash_of(const u32 (&words)[BITS + 1], int input, int output) {
  const int position = input % 8 / 2 * 8 + input % 2 + input / 8 * 2 + 4 * output;
  const int end = 32 + BITS * (position + 1), last = (end - 1) / 32, shift = 32 * (last + 1) - end;
  u32 state = __funnelshift_r(words[last], words[last - 1], shift) & 0xffff;
  if (0 < shift && shift < 16) {  // a left shift can run on the multiplier, which has less to do
    asm("mul.lo.u32 %0, %1, %2;" : "=r"(state) : "r"(words[last]), "r"(1 << (16 - shift)));
    state >>= 16;
  }
  return state * MUL1;
}

INLINE void multiply(int (&sums)[4], const u32 (&words)[BITS + 1], int input, u32 first, u32 second) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(hash_of(words, input, 0)), "r"(hash_of(words, input, 1)), "r"(hash_of(words, input + 1, 0)),
        "r"(hash_of(words, input + 1, 1)), "r"(first), "r"(second));
}

struct Products {
  static constexpr int COUNT = 2;
  float sums[COUNT] = {};

  // `tiles` is the warp's first one of this run. It takes four at a time.
  INLINE void add_run(const u32* tiles, const Inputs& inputs, int run) {
    const int lane = threadIdx.x % 32, first_word = lane / 4 * BITS;
    const uint4* digits = &inputs.digits[lane / 4 % (2 * TOKENS)][32 * run + lane % 4];
    int by_digit[4] = {};
    UNROLL for (int first = 0; first < TILES; first += 4) {
      const u32* tile = tiles + (first + lane % 4) * ROW_PITCH;
      u32 words[BITS + 1] = {tile[(first_word + TILE_WORDS - 1) % TILE_WORDS]};
      UNROLL for (int i = 0; i < BITS; ++i) words[i + 1] = tile[first_word + i];
      UNROLL for (int input = 0; input < 16; input += 4) {
        const uint4 four = digits[4 * first + input];
        multiply(by_digit, words, input, four.x, four.y);
        multiply(by_digit, words, input + 2, four.z, four.w);
      }
    }
    const float2 terms = inputs.terms[lane % TOKENS][run];
    UNROLL for (int i = 0; i < COUNT; ++i) sums[i] += fmaf(int(256u * by_digit[2 * i] + by_digit[2 * i + 1]), terms.x, terms.y);
  }

  INLINE Product at(int i) const {
    const int lane = threadIdx.x % 32;
    return {lane % 4, lane / 4 + 8 * i, sums[i]};
  }
};

#endif
