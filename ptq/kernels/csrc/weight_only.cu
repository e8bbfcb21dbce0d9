// out[M, N] = x[M, K] * W[N, K]^T + bias, for packed W and 16-bit x. With WIDEN, out = W instead.
//
// The weight      BITS, EXPONENT_BITS (0 for integers), GROUP (0 for a whole row), ZEROS
// The tiling      ROW_TILES of 16 rows and TOKEN_TILES of 8 tokens per block; its WARPS share K out
//                 in steps of 64 columns, each with STAGES steps in flight
//
// W is the 16 x 16 operand of mma, so that as few as 8 tokens fill the other. Lane 4g + t holds
// rows g and g + 8, columns 8t..8t+7 of each half of a step. That is not mma's own order of columns,
// but a sum does not care as long as x agrees, and it lets x be read 16 bytes at a time.
// Those 32 codes are 16 pairs, ordered by half, row, column. The pairs' first members form a bit
// stream through the low halves of BITS words and the second members through the high halves,
// so that one shift and one mask yield both.

constexpr int VECTOR = BITS % 4 == 0 ? 4 : BITS % 2 == 0 ? 2 : 1;  // words per load
constexpr int LOADS = BITS / VECTOR;
constexpr int GROUPS_PER_STEP = GROUP % 64 == 0 ? 1 : 2;  // as one lane sees them

struct alignas(4 * VECTOR) Words {
  u32 word[VECTOR];
};

// For rows g (low half) and g + 8 (high half).
struct alignas(ZEROS ? 8 : 4) Range {
  u32 scales;
#if ZEROS
  u32 zeros;
#endif
};

struct Tile {
  Words codes[LOADS];
  Range ranges[GROUPS_PER_STEP];
};

__device__ constexpr u32 both(u32 half) { return half * 0x10001u; }
constexpr int MANTISSA = BF16 ? 7 : 10, BIAS = BF16 ? 127 : 15;
__device__ constexpr u32 power_of_two(int exponent) { return both((BIAS + exponent) << MANTISSA); }
constexpr u32 SIGNS = both(0x8000), ONE = power_of_two(0);
constexpr u32 UNITS = power_of_two(MANTISSA);  // from here up, the mantissa counts in ones

INLINE u32 mask_or(u32 value, u32 mask, u32 other) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(value), "r"(mask), "r"(other));
  return result;
}

// A pair of codes in the low BITS of each half, with litter above them.
INLINE u32 fields(const Tile& tile, int pair) {
  const int index = pair * BITS / 16, shift = pair * BITS % 16, here = 16 - shift;
  const u32 first = tile.codes[index / VECTOR].word[index % VECTOR] >> shift;
  if (here >= BITS) return first;
  const u32 rest = tile.codes[(index + 1) / VECTOR].word[(index + 1) % VECTOR] << here;
  const u32 mask = both((1 << here) - 1);
  return mask_or(first, mask, rest & ~mask);
}

// The pair's codes minus the zero point, exactly.
INLINE u32 levels(u32 fields, u32 zero) {
#if EXPONENT_BITS
  constexpr int mantissa = BITS - 1 - EXPONENT_BITS, bias = (1 << (EXPONENT_BITS - 1)) - 1;
  const u32 magnitude = (fields & both((1 << (BITS - 1)) - 1)) << (MANTISSA - mantissa);
  return fma_halves(mask_or(fields << (16 - BITS), SIGNS, magnitude), power_of_two(BIAS - bias), SIGNS);
#elif BITS == 1
  return mask_or(~fields << 15, SIGNS, ONE);
#else
  // Codes are stored with 2^(BITS-1) added.
  if constexpr (BITS > MANTISSA) {
    // The top bit does not fit in bf16's mantissa: take 256 off where it is clear, else 128.
    const u32 offset = mask_or(~fields, both(0x80), UNITS | SIGNS);
    const u32 codes = fma_halves(mask_or(fields, both(0x7f), UNITS), ONE, offset);
    return ZEROS ? fma_halves(zero, ONE | SIGNS, codes) : codes;
  } else {
    constexpr u32 offset = SIGNS | UNITS | both(1 << (BITS - 1));
    const u32 shift = ZEROS ? fma_halves(zero, ONE | SIGNS, offset) : offset;
    return fma_halves(mask_or(fields, both((1 << BITS) - 1), UNITS), ONE, shift);
  }
#endif
}

// Eight weights of row g + 8 * row, rounded just as a dense copy of the weight would be.
INLINE uint4 widen(const Tile& tile, int half, int row) {
  const Range& range = tile.ranges[half % GROUPS_PER_STEP];
  const u32 selector = row ? 0x3232 : 0x1010, scale = __byte_perm(range.scales, 0, selector);
#if ZEROS
  const u32 zero = __byte_perm(range.zeros, 0, selector);
#else
  const u32 zero = 0;
#endif
  u32 pairs[4];
  UNROLL for (int i = 0; i < 4; ++i)
    pairs[i] = fma_halves(levels(fields(tile, 8 * half + 4 * row + i), zero), scale, SIGNS);
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

INLINE int group_of(int step, int half, int lane) {
#if GROUP == 0
  return 0;
#else
  return u32(64 * step + (GROUP % 64 ? 32 * half : 0) + (GROUP % 32 ? 8 * (lane % 4) : 0)) / GROUP;
#endif
}

#if WIDEN

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    weight_only(const Words* __restrict__ codes, const Range* __restrict__ ranges, u16* __restrict__ out, int N,
                int K, int groups) {
  const int lane = threadIdx.x % 32, steps = (K + 63) / 64, step = blockIdx.x * WARPS + threadIdx.x / 32;
  if (step >= steps) return;
  Tile tile;
  UNROLL for (int i = 0; i < LOADS; ++i) tile.codes[i] = codes[((u64(blockIdx.y) * steps + step) * LOADS + i) * 32 + lane];
  UNROLL for (int i = 0; i < GROUPS_PER_STEP; ++i)
    tile.ranges[i] = ranges[(u64(blockIdx.y) * groups + group_of(step, i, lane)) * 8 + lane / 4];
  UNROLL for (int row = 0; row < 2; ++row) UNROLL for (int half = 0; half < 2; ++half) {
    const int n = 16 * blockIdx.y + 8 * row + lane / 4, k = 64 * step + 32 * half + 8 * (lane % 4);
    if (n < N && k < K) *reinterpret_cast<uint4*>(out + u64(n) * K + k) = widen(tile, half, row);
  }
}

#else

// Each lane reads back only what it fetched itself, so the main loop needs no barrier.
struct Stage {
  Words codes[ROW_TILES][LOADS][32];
  Range ranges[ROW_TILES][GROUPS_PER_STEP][32];
};

constexpr int ROWS = 16 * ROW_TILES, TOKENS = 8 * TOKEN_TILES;

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    weight_only(const u16* x, const Words* codes, const Range* ranges, const u16* bias, u16* out, int M, int N, int K,
                int groups) {
  extern __shared__ uint4 shared[];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, g = lane / 4, t = lane % 4;
  const int steps = (K + 63) / 64, first_token = TOKENS * blockIdx.y;
  Stage* stages = reinterpret_cast<Stage*>(shared) + warp * STAGES;
  codes += u64(blockIdx.x) * ROW_TILES * steps * LOADS * 32 + lane;
  ranges += u64(blockIdx.x) * ROW_TILES * groups * 8 + g;

  auto fetch = [&](Stage& stage, int step) {
    if (step < steps) {
      UNROLL for (int r = 0; r < ROW_TILES; ++r) {
        UNROLL for (int i = 0; i < LOADS; ++i)
          copy_async<sizeof(Words)>(&stage.codes[r][i][lane], codes + ((r * steps + step) * LOADS + i) * 32);
        UNROLL for (int i = 0; i < GROUPS_PER_STEP; ++i)
          copy_async<sizeof(Range)>(&stage.ranges[r][i][lane], ranges + (r * groups + group_of(step, i, lane)) * 8);
      }
    }
    commit_copies();
  };
  auto read_x = [&](uint4(&values)[TOKEN_TILES][2], int step) {
    UNROLL for (int m = 0; m < TOKEN_TILES; ++m) UNROLL for (int half = 0; half < 2; ++half) {
      const int token = first_token + 8 * m + g, k = 64 * step + 32 * half + 8 * t;
      values[m][half] = token < M && k < K ? *reinterpret_cast<const uint4*>(x + u64(token) * K + k) : uint4{};
    }
  };

  UNROLL for (int i = 0; i < STAGES; ++i) fetch(stages[i], warp + i * WARPS);
  wait_for_inputs();

  float sums[ROW_TILES][TOKEN_TILES][4] = {};
  uint4 inputs[2][TOKEN_TILES][2];
  read_x(inputs[0], warp);
  static_assert(STAGES % 2 == 0, "the two buffers of x alternate with the stages");
  for (int base = warp; base < steps; base += STAGES * WARPS) {
    UNROLL for (int i = 0; i < STAGES; ++i) {
      const int step = base + i * WARPS;
      if (step >= steps) break;
      read_x(inputs[(i + 1) % 2], step + WARPS);
      wait_for_copies<STAGES - 1>();
      UNROLL for (int r = 0; r < ROW_TILES; ++r) {
        Tile tile;
        UNROLL for (int j = 0; j < LOADS; ++j) tile.codes[j] = stages[i].codes[r][j][lane];
        UNROLL for (int j = 0; j < GROUPS_PER_STEP; ++j) tile.ranges[j] = stages[i].ranges[r][j][lane];
        UNROLL for (int half = 0; half < 2; ++half) {
          const uint4 upper = widen(tile, half, 0), lower = widen(tile, half, 1);
          UNROLL for (int m = 0; m < TOKEN_TILES; ++m) {
            const uint4 b = inputs[i % 2][m][half];
            mma_halves(sums[r][m], upper.x, lower.x, upper.y, lower.y, b.x, b.y);
            mma_halves(sums[r][m], upper.z, lower.z, upper.w, lower.w, b.z, b.w);
          }
        }
      }
      fetch(stages[i], step + STAGES * WARPS);
    }
  }

  // The warps' shares are added in a fixed order, so results repeat. The padding spreads the banks.
  wait_for_copies<0>();
  __syncthreads();
  auto shares = reinterpret_cast<float(*)[TOKENS][ROWS + 4]>(shared);
  UNROLL for (int r = 0; r < ROW_TILES; ++r) UNROLL for (int m = 0; m < TOKEN_TILES; ++m)
    UNROLL for (int i = 0; i < 4; ++i) shares[warp][8 * m + 2 * t + i % 2][16 * r + 8 * (i / 2) + g] = sums[r][m][i];
  __syncthreads();
  for (int index = threadIdx.x; index < min(TOKENS, M - first_token) * ROWS; index += 32 * WARPS) {
    const int token = index / ROWS, row = index % ROWS, n = ROWS * blockIdx.x + row;
    if (n >= N) continue;
    float sum = bias ? to_float(bias[n]) : 0.f;
    UNROLL for (int w = 0; w < WARPS; ++w) sum += shares[w][token][row];
    out[u64(first_token + token) * N + n] = to_half(sum);
  }
}

#endif
