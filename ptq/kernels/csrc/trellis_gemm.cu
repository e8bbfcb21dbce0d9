// Scales and mixes the inputs, and multiplies them by a trellis's values as it decodes them. trellis_finish.cu follows.
//
// A block takes TOKENS tokens, one panel and a share of K, a chunk of columns at a time. A warp takes 16 of its outputs.
// Several blocks share a multiprocessor, so that one's loads overlap another's work.
// BY_BYTES  which of the two headers below multiplies
// ROUTED    there are many experts, and x is sorted by them: `ends` says where each one's tokens end
//
// x [M, K]    rings [experts, panels, K / 16, 8 tiles]    input_scales [experts, layers, K]    sums [M, panels, shares, 128]

#include "pipeline.cuh"
#include "routing.cuh"
#include "trellis.cuh"
#include "trellis_bytes.cuh"
#include "trellis_halves.cuh"

constexpr int WARPS = TILES, THREADS = 32 * WARPS, RUN_WORDS = TILES * ROW_WORDS;

struct Chunk {
  u32 rings[RUNS * TILES][ROW_PITCH];
  Inputs inputs;
};

INLINE void fetch_rings(Chunk& chunk, const u32* rings, int runs) {
  UNROLL for (int first = 0; first < RUNS * RUN_WORDS; first += 4 * THREADS) {
    const u32 word = first + 4 * threadIdx.x;
    if (word < runs * RUN_WORDS) copy_async<16>(&chunk.rings[word / ROW_WORDS][word % ROW_WORDS], rings + word);
  }
}

// A warp's run of 128 inputs.
INLINE void mix_inputs(const u16* x, const u16* scales, float (&mixed)[4]) {
  const int lane = threadIdx.x % 32;
  const FourHalves inputs = reinterpret_cast<const FourHalves*>(x)[lane];
  const FourHalves factors = reinterpret_cast<const FourHalves*>(scales)[lane];
  UNROLL for (int i = 0; i < 4; ++i) mixed[i] = to_float(inputs.values[i]) * float16_value(factors.values[i]);
  hadamard_in_warp(mixed);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    trellis_gemm(const u16* x, const u32* __restrict__ rings, const u16* __restrict__ input_scales,
                 const Panel* __restrict__ table, const int* ends, float* out, int M, int K, int panels, int layers,
                 int experts) {
  extern __shared__ uint4 memory[];
  Chunk& chunk = *reinterpret_cast<Chunk*>(memory);
  const int warp = threadIdx.x / 32, panel = blockIdx.x % panels, slot = blockIdx.x / panels;
  if (ROUTED) wait_for_inputs();
  const int3 place = ROUTED ? route(ends, experts, slot) : int3{0, TOKENS * slot, M};
  const int expert = place.x, first_token = place.y, tokens = min(TOKENS, place.z - first_token), all_runs = K / SIDE;
  if (tokens <= 0) return;
  rings += (u64(expert) * panels + panel) * all_runs * RUN_WORDS;
  input_scales += u64(expert * layers + table[panel].layer) * K;
  x += u64(first_token) * K;

  Products products;
  const int start = all_runs * blockIdx.y / gridDim.y, end = all_runs * (blockIdx.y + 1) / gridDim.y;
  for (int first = start; first < end; first += RUNS) {
    const int runs = min(RUNS, end - first);
    if (first > start) __syncthreads();
    fetch_rings(chunk, rings + first * RUN_WORDS, runs);
    if (!ROUTED && first == start) wait_for_inputs();
    for (int job = warp; job < tokens * RUNS; job += WARPS) {
      const int token = job / RUNS, run = job % RUNS, column = SIDE * (first + run);
      if (run >= runs) continue;
      float mixed[4];
      mix_inputs(x + u64(token) * K + column, input_scales + column, mixed);
      chunk.inputs.keep(token, run, mixed);
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
    _Pragma("unroll 1") for (int run = 0; run < runs; ++run) products.add_run(&chunk.rings[TILES * run][TILE_WORDS * warp], chunk.inputs, run);
  }

  // What was left in the place of an absent token has reached only that token's sums.
  UNROLL for (int i = 0; i < Products::COUNT; ++i) {
    const auto [token, output, sum] = products.at(i);
    if (token < tokens) out[((u64(first_token + token) * panels + panel) * gridDim.y + blockIdx.y) * SIDE + 16 * warp + output] = sum;
  }
}
