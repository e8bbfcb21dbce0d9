// Scales and mixes the inputs, and multiplies them by a trellis's values as it decodes them. trellis_finish.cu follows.
//
// A block takes TOKENS tokens, one panel and a share of K, a chunk of columns at a time. A warp takes 16 of its outputs.
// Several blocks share a multiprocessor, so that one's loads overlap another's work.
// ROUTED    there are many experts, and x is sorted by them: `ends` says where each one's tokens end
//
// x [M, K]    rings [experts, panels, K / 16, 8 tiles]    input_scales [experts, layers, K]    sums [M, panels, shares, 128]

#include "pipeline.cuh"
#include "routing.cuh"
#include "trellis.cuh"

constexpr int WARPS = TILES, THREADS = 32 * WARPS, OCTETS = TOKENS / 8, RUN_WORDS = TILES * TILES * TILE_WORDS;

struct Chunk {
  u32 rings[RUNS][TILES][WARPS][TILE_WORDS];
  u16 inputs[TOKENS][RUNS * SIDE + 8];  // float16; the padding spreads the tokens over the banks
};

INLINE void multiply(float (&sums)[4], const u32 (&pairs)[4], u32 first, u32 second) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(pairs[0]), "r"(pairs[2]), "r"(pairs[1]), "r"(pairs[3]), "r"(first), "r"(second));
}

// A warp's run of 128 inputs.
INLINE void mix_inputs(const u16* x, const u16* scales, u16* mixed) {
  const int lane = threadIdx.x % 32;
  const FourHalves inputs = reinterpret_cast<const FourHalves*>(x)[lane];
  const FourHalves factors = reinterpret_cast<const FourHalves*>(scales)[lane];
  float values[4];
  UNROLL for (int i = 0; i < 4; ++i) values[i] = to_float(inputs.values[i]) * float16_value(factors.values[i]);
  hadamard_in_warp(values);
  uint2 pairs;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pairs.x) : "f"(values[0]), "f"(values[1]));
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pairs.y) : "f"(values[2]), "f"(values[3]));
  reinterpret_cast<uint2*>(mixed)[lane] = pairs;
}

INLINE void multiply_run(const Chunk& chunk, int run, const RingReader& reader, float (&sums)[OCTETS][4]) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  UNROLL for (int tile = 0; tile < TILES; tile += 2) {
    u32 pairs[2][4];
    UNROLL for (int i = 0; i < 2; ++i) reader.decode(chunk.rings[run][tile + i][warp], pairs[i]);
    UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
      u32 x[4];
      const u32 address = shared_address(&chunk.inputs[8 * octet + lane % 8][SIDE * run + 16 * tile + lane / 8 * 8]);
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(address));
      UNROLL for (int i = 0; i < 2; ++i) multiply(sums[octet], pairs[i], x[2 * i], x[2 * i + 1]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    trellis_gemm(const u16* x, const u32* __restrict__ rings, const u16* __restrict__ input_scales,
                 const Panel* __restrict__ table, const int* ends, float* out, int M, int K, int panels, int layers,
                 int experts) {
  extern __shared__ uint4 memory[];
  Chunk& chunk = *reinterpret_cast<Chunk*>(memory);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, panel = blockIdx.x % panels, slot = blockIdx.x / panels;
  if (ROUTED) wait_for_inputs();
  const int3 place = ROUTED ? route(ends, experts, slot) : int3{0, TOKENS * slot, M};
  const int expert = place.x, first_token = place.y, tokens = min(TOKENS, place.z - first_token), all_runs = K / SIDE;
  if (tokens <= 0) return;
  rings += (u64(expert) * panels + panel) * all_runs * RUN_WORDS;
  input_scales += u64(expert * layers + table[panel].layer) * K;
  x += u64(first_token) * K;

  const RingReader reader;
  float sums[OCTETS][4] = {};
  const int start = all_runs * blockIdx.y / gridDim.y, end = all_runs * (blockIdx.y + 1) / gridDim.y;
  for (int first = start; first < end; first += RUNS) {
    const int runs = min(RUNS, end - first);
    if (first > start) __syncthreads();
    for (int i = threadIdx.x; i < runs * RUN_WORDS / 4; i += THREADS) copy_async<16>(memory + i, rings + first * RUN_WORDS + 4 * i);
    if (!ROUTED && first == start) wait_for_inputs();
    for (int job = warp; job < tokens * RUNS; job += WARPS) {
      const int token = job / RUNS, run = job % RUNS, column = SIDE * (first + run);
      if (run < runs) mix_inputs(x + u64(token) * K + column, input_scales + column, &chunk.inputs[token][SIDE * run]);
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
    _Pragma("unroll 1") for (int run = 0; run < runs; ++run) multiply_run(chunk, run, reader, sums);
  }

  // What was left in the place of an absent token has reached only that token's sums.
  UNROLL for (int octet = 0; octet < OCTETS; ++octet) UNROLL for (int i = 0; i < 4; ++i) {
    const int token = 8 * octet + lane % 4 * 2 + i % 2, output = 16 * warp + lane / 4 + i / 2 * 8;
    if (token < tokens) out[((u64(first_token + token) * panels + panel) * gridDim.y + blockIdx.y) * SIDE + output] = sums[octet][i];
  }
}
