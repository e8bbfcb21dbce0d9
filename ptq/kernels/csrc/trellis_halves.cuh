// A warp's products of a trellis with TOKENS tokens, for any codebook: it decodes the values to float16.

#if !BY_BYTES

struct Inputs {
  u16 values[TOKENS][RUNS * SIDE + 8];  // float16; the padding spreads the tokens over the banks

  // A lane has four of a run's mixed inputs.
  INLINE void keep(int token, int run, const float (&mixed)[4]) {
    uint2 pairs;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pairs.x) : "f"(mixed[0]), "f"(mixed[1]));
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pairs.y) : "f"(mixed[2]), "f"(mixed[3]));
    reinterpret_cast<uint2*>(&values[token][SIDE * run])[threadIdx.x % 32] = pairs;
  }
};

INLINE void multiply(float (&sums)[4], const u32 (&pairs)[4], u32 first, u32 second) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(pairs[0]), "r"(pairs[2]), "r"(pairs[1]), "r"(pairs[3]), "r"(first), "r"(second));
}

struct Products {
  static constexpr int OCTETS = TOKENS / 8, COUNT = 4 * OCTETS;
  const RingReader reader;
  float sums[OCTETS][4] = {};

  // `tiles` is the warp's first one of this run.
  INLINE void add_run(const u32* tiles, const Inputs& inputs, int run) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int tile = 0; tile < TILES; tile += 2) {
      u32 pairs[2][4];
      UNROLL for (int i = 0; i < 2; ++i) reader.decode(tiles + (tile + i) * ROW_PITCH, pairs[i]);
      UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
        u32 x[4];
        const u32 address = shared_address(&inputs.values[8 * octet + lane % 8][SIDE * run + 16 * tile + lane / 8 * 8]);
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(address));
        UNROLL for (int i = 0; i < 2; ++i) multiply(sums[octet], pairs[i], x[2 * i], x[2 * i + 1]);
      }
    }
  }

  INLINE Product at(int i) const {
    const int lane = threadIdx.x % 32;
    return {i / 4 * 8 + lane % 4 * 2 + i % 2, lane / 4 + i % 4 / 2 * 8, sums[i / 4][i % 4]};
  }
};

#endif
