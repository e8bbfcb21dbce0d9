// Finds the ring on a bit-shift trellis that lies nearest to each row of `targets`. A block takes one ring at a time.
//
// A state is a branch's number and then an edge; it is also the edge before, and then a symbol. Each thread owns some
// chunks of CHUNK edges, and keeps the values of all branches into them in its registers, as pairs of float16.
// Costs are float16 too, less the lowest of the step before, so that they stay fine where it matters.
//
// A first pass over the SEAM positions on each side of the ring's start chooses the edge on which it closes.
//
// targets, symbols, found [rings, LENGTH]    values [2^STATE_BITS]    choices [blocks, LENGTH, EDGES / CHUNK]

constexpr int BRANCHES = 1 << BITS, EDGES = 1 << (STATE_BITS - BITS), WORDS = EDGES / CHUNK, WARPS = THREADS / 32;
constexpr int PAIRS = CHUNK / 2, CHUNKS = WORDS / THREADS, STAGED_STEPS = STAGED_BYTES / 4 / WORDS, ANY_EDGE = -1;
constexpr u32 TWICE = 0x10001, ENDLESS = 0x7c00;
constexpr float LARGEST_TARGET = 16.f;  // far past every value; it keeps the costs finite

#define ON_PAIRS(name, instruction)                                  \
  INLINE u32 name(u32 a, u32 b) {                                    \
    u32 result;                                                      \
    asm(instruction " %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b)); \
    return result;                                                   \
  }
ON_PAIRS(subtract, "sub.f16x2")
ON_PAIRS(lesser, "min.f16x2")
ON_PAIRS(mask_if_less, "set.lt.u32.f16x2")

INLINE u32 twice(u16 half) {
  u32 pair;
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(half));
  return pair;
}

struct alignas(4 * PAIRS) Chunk {
  u32 pairs[PAIRS];
};

extern __shared__ uint4 memory[];  // the costs before and after a step; or choices that are being traced
__shared__ u32 aims[LENGTH], lowest[2][WARPS];
__shared__ u16 states[LENGTH];
__shared__ int traced_edge;

// Costs are never negative, so their bits are in the same order.
INLINE u32 lowest_cost(int step) { return __reduce_min_sync(WHOLE_WARP, lowest[step % 2][threadIdx.x % WARPS]); }

INLINE u16* costs_at(int step) { return reinterpret_cast<u16*>(memory) + step % 2 * EDGES; }

INLINE void take_step(const Chunk (&values)[CHUNKS][BRANCHES], int step, u32 aim, u32* choices) {
  const u16* before = costs_at(step);
  const u32 floor = twice(lowest_cost(step));
  u32 least = TWICE * ENDLESS;
  UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    const int word = chunk * THREADS + threadIdx.x;
    const u16* earlier = before + (word * CHUNK >> BITS);
    Chunk best;
    u32 chosen = 0;
    UNROLL for (int pair = 0; pair < PAIRS; ++pair) {
      u32 choice = 0;
      UNROLL for (int branch = 0; branch < BRANCHES; ++branch) {
        const u32 gap = subtract(values[chunk][branch].pairs[pair], aim);
        const u32 cost = fma_halves(gap, gap, twice(earlier[branch * (EDGES >> BITS) + (2 * pair >> BITS)]));
        const u32 is_better = branch ? mask_if_less(cost, best.pairs[pair]) : 0;
        choice = (choice & ~is_better) | (TWICE * branch << BITS * pair & is_better);
        best.pairs[pair] = branch ? lesser(cost, best.pairs[pair]) : cost;
      }
      chosen |= choice;
      best.pairs[pair] = subtract(best.pairs[pair], floor);
      least = lesser(least, best.pairs[pair]);
    }
    reinterpret_cast<Chunk*>(costs_at(step + 1))[word] = best;
    choices[step * WORDS + word] = chosen;
  }
  least = __reduce_min_sync(WHOLE_WARP, min(least >> 16, least & 0xffff));
  if (threadIdx.x % 32 == 0) lowest[(step + 1) % 2][threadIdx.x / 32] = least;
  __syncthreads();
}

INLINE void choose_cheapest_edge(int step) {
  const u32 least = lowest_cost(step);
  for (int edge = threadIdx.x; edge < EDGES; edge += THREADS)
    if (costs_at(step)[edge] == least) atomicMin(&traced_edge, edge);
}

// From `traced_edge` after the last step, to the edge before the first. One load from global memory for each step
// would take half as long as the search.
INLINE void trace_back(const u32* choices, int first, int end) {
  for (; end > first; end -= STAGED_STEPS) {
    const int start = max(first, end - STAGED_STEPS);
    __syncthreads();
    _Pragma("unroll 8") for (int i = threadIdx.x; i < (end - start) * WORDS / 4; i += THREADS)
      memory[i] = reinterpret_cast<const uint4*>(choices + start * WORDS)[i];
    __syncthreads();
    if (threadIdx.x) continue;
    u32 edge = traced_edge;
    for (int step = end - 1; step >= start; --step) {
      const u32 word = reinterpret_cast<const u32*>(memory)[(step - start) * WORDS + edge / CHUNK];
      const u32 state = (word >> (edge % 2 * 16 + edge % CHUNK / 2 * BITS)) % BRANCHES * EDGES + edge;
      states[step] = state;
      edge = state >> BITS;
    }
    traced_edge = edge;
  }
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    viterbi(const float* __restrict__ targets, const u16* __restrict__ values, u32* choices, u8* __restrict__ symbols,
            float* __restrict__ found, int rings) {
  const int thread = threadIdx.x;
  choices += u64(blockIdx.x) * LENGTH * WORDS;
  Chunk own_values[CHUNKS][BRANCHES];
  UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) UNROLL for (int branch = 0; branch < BRANCHES; ++branch)
    own_values[chunk][branch] = reinterpret_cast<const Chunk*>(values)[branch * WORDS + chunk * THREADS + thread];

  for (u64 ring = blockIdx.x; ring < rings; ring += gridDim.x) {
    for (int i = thread; i < LENGTH; i += THREADS)
      aims[i] = twice(to_half(fminf(fmaxf(targets[ring * LENGTH + i], -LARGEST_TARGET), LARGEST_TARGET)));
    if (!thread) traced_edge = EDGES;
    _Pragma("unroll 1") for (int pass = 0; pass < 2; ++pass) {
      const int start = pass ? traced_edge : ANY_EDGE, first = pass ? 0 : LENGTH - SEAM, steps = pass ? LENGTH : 2 * SEAM;
      for (int edge = thread; edge < EDGES; edge += THREADS) costs_at(0)[edge] = start == ANY_EDGE || edge == start ? 0 : ENDLESS;
      if (thread < WARPS) lowest[0][thread] = 0;
      __syncthreads();
      _Pragma("unroll 1") for (int step = 0; step < steps; ++step)
        take_step(own_values, step, aims[u32(first + step) % LENGTH], choices);
      if (!pass) choose_cheapest_edge(steps);
      trace_back(choices, pass ? 0 : SEAM, steps);
    }
    for (int i = thread; i < LENGTH; i += THREADS) {
      symbols[ring * LENGTH + i] = states[i] % BRANCHES;
      found[ring * LENGTH + i] = to_float(values[states[i]]);
    }
  }
}
