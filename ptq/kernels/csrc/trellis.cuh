// Decoding a trellis's tiles, and its Hadamard matrix. See formats/trellis.py.
//
// HALF_BITS   twice the bits of a weight
// CODEBOOK    0 for 3inst, 1 for mcg, 2 for mul1

constexpr int SIDE = 128, TILE_WORDS = 4 * HALF_BITS, TILES = SIDE / 16;
constexpr int ROW_WORDS = TILES * TILE_WORDS, ROW_PITCH = ROW_WORDS + 8;  // in shared memory, rows start in different banks
constexpr u32 MUL1 = 0x83DCD12D;
constexpr float HADAMARD_NORM = 0.08838834764831845f;

// A panel is 128 outputs of one of the layers in a stack.
struct Panel {
  int layer, first_output, outputs;
};

struct Product {
  int token, output;  // within a warp's tile
  float sum;
};

INLINE float float16_value(u16 half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

// The values of two states, as a pair of float16.
INLINE u32 values_of(u32 first, u32 second) {
  u32 pair;
  if constexpr (CODEBOOK == 2) {
    auto byte_sum = [](u32 state) { return __dp4a(state * MUL1, 0x01010101u, 0x6400u); };  // 1024 + it, in float16
    const u32 sums = __byte_perm(byte_sum(first), byte_sum(second), 0x5410);
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(sums), "r"(0x1EEE1EEE), "r"(0xC931C931));
  } else {
    auto terms = [](u32 state) {
      return ((CODEBOOK ? state * 0xCBAC1FEDu : state * 89226354u + 64248484u) & 0x8FFF8FFF) ^ 0x3B603B60;
    };
    const u32 a = terms(first), b = terms(second);
    asm("add.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(__byte_perm(a, b, 0x5410)), "r"(__byte_perm(a, b, 0x7632)));
  }
  return pair;
}

// A lane has eight positions of each ring.
struct RingReader {
  static constexpr int WORDS = HALF_BITS <= 6 || HALF_BITS == 8 ? 2 : 3;  // that hold their states
  int places[WORDS], shift;

  INLINE RingReader() {
    const int end = 4 * HALF_BITS * (threadIdx.x % 32 + 1), last = (end - 1) / 32;
    UNROLL for (int i = 0; i < WORDS; ++i) places[i] = (last - i + TILE_WORDS) % TILE_WORDS;
    shift = HALF_BITS % 8 ? 32 * (last + 1) - end : 0;
  }

  // Pair p has the output lane / 4 + p / 2 * 8, and two inputs from lane % 4 * 2 + p % 2 * 8.
  INLINE void decode(const u32* tile, u32 (&pairs)[4]) const {
    u32 words[WORDS + 1] = {};  // from the lane's last bit backwards
    UNROLL for (int i = 0; i < WORDS; ++i) words[i] = tile[places[i]];
    UNROLL for (int i = 0; i < WORDS; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], shift);
    auto state = [&](int position) {
      const int later_bits = 4 * HALF_BITS - (position + 1) * HALF_BITS / 2;
      return __funnelshift_r(words[later_bits / 32], words[later_bits / 32 + 1], later_bits % 32) & 0xffff;
    };
    UNROLL for (int p = 0; p < 4; ++p) pairs[p] = values_of(state(2 * p), state(2 * p + 1));
  }
};

template <int SIZE>
INLINE void hadamard_in_thread(float (&values)[SIZE]) {
  UNROLL for (int gap = 1; gap < SIZE; gap *= 2) UNROLL for (int i = 0; i < SIZE; ++i)
    if (!(i & gap)) {
      const float a = values[i], b = values[i + gap];
      values[i] = a + b, values[i + gap] = a - b;
    }
}

// Of 128 values, four to a lane.
INLINE void hadamard_in_warp(float (&values)[4]) {
  hadamard_in_thread(values);
  UNROLL for (int gap = 1; gap < 32; gap *= 2) UNROLL for (int i = 0; i < 4; ++i)
    values[i] = fmaf(values[i], threadIdx.x & gap ? -1.f : 1.f, __shfl_xor_sync(WHOLE_WARP, values[i], gap));
  UNROLL for (int i = 0; i < 4; ++i) values[i] *= HADAMARD_NORM;
}

struct alignas(8) FourHalves {
  u16 values[4];
};
