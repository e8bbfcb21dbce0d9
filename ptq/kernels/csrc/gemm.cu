// out[M, N] = x[M, K] * W[N, K]^T + bias, for every kind of weight in weights.cuh. An odd N pads out's rows.
//
// A tile is 128 rows by TOKENS tokens. W is the tensor cores' larger operand, so that as few as 8 tokens
// fill the other. PRODUCERS threads keep a ring of stages full, while eight warps decode and multiply.
// The weights do not depend on earlier kernels, so the ring fills with them while those finish.
//
// X_GROUP   columns to a scale of x, whose scales are [group][token]; 0 for one to a token
// GATED     rows alternate between a gate and its value, and out[M, N / 2] = silu(gate) * value
// ROUTED    W holds many experts, and x is sorted by them: `ends` says where each one's tokens end
//
// Where whole tiles would leave multiprocessors idle, blocks share a tile's K. Shares are added in a fixed order, so
// results repeat.
// SPLIT     a cluster of gridDim.x blocks shares each tile, and adds the shares in its own shared memory
// STREAMED  after the `whole_tiles`, `sharers` blocks take equal runs of all remaining steps (stream-K).
//           Their shares go to `scratch`, and a second launch adds them, FINISH octets to a block

#include "pipeline.cuh"
#include "routing.cuh"
#include "shares.cuh"
#include "tensor_cores.cuh"
#include "weights.cuh"

constexpr int CONSUMERS = 32 * WARPS, MAX_STAGES = 32, OCTETS = TOKENS / 8, X_TILES = X_BITS / 8;
// Sums move to float32 totals where scales change, and in FP8, whose tensor cores keep few bits of a long sum.
#define PROMOTE (X_BITS == 8 && (RUN || X_FLOAT))
constexpr int WIDEST = WARPGROUPS ? 128 : 32, WIDTH = TOKENS < WIDEST ? TOKENS : WIDEST, PARTS = TOKENS / WIDTH;
#if PROMOTE
using Total = float;
#else
using Total = Sum;
#endif

struct Inputs {
  u8 tiles[X_TILES][128 * TOKENS];
};

struct Weights {
  WeightTile weight_tile;
#if X_GROUP
  float x_scales[RUNS][TOKENS];
#endif
};

struct Tile {
  int panel, stored_panel, first_token, end_token, first_step, end_step;
  int slot = -1;  // in `scratch`, for a streamed share
};

// Stores a lane's outputs from a unit on. A unit is one warp's share of eight tokens; of that, a lane has
// two tokens of one row, then of the next.
struct Cursor {
  u16* place;
  int pitch, tokens_left;

  INLINE Cursor(u16* out, int N, const Tile& tile, int unit) {
    const int lane = threadIdx.x % 32, n = SIDE * tile.panel + 16 * (unit % WARPS) + lane / 4 * 2;
    const int token = tile.first_token + unit / WARPS * 8 + lane % 4 * 2;
    pitch = GATED ? N / 2 : N + N % 2;
    place = out + u64(token) * pitch + (GATED ? n / 2 : n);
    tokens_left = n < N ? tile.end_token - token : 0;
  }
  INLINE void put(u16* to, float first, float second) {
    if (GATED) *to = to_half(silu(first) * second);
    else *reinterpret_cast<u32*>(to) = to_halves(first, second);
  }
  INLINE void store(float4 values) {
    if (tokens_left > 0) put(place, values.x, values.z);
    if (tokens_left > 1) put(place + pitch, values.y, values.w);
    place += 8 * pitch, tokens_left -= 8;
  }
};

// For each thread, a row for each octet and then one for their scale.
using Slot = Stored[OCTETS + 1][CONSUMERS];

extern "C" __global__ void __launch_bounds__(FINISH ? CONSUMERS : CONSUMERS + PRODUCERS, RESIDENT)
    gemm(const __grid_constant__ TensorMap x_map, const u8* x, const float* x_scales, const float* x_zeros,
            const WeightTile* weight_tiles, const float2* row_scales, const int2* row_sums, const u16* bias, const int* ends,
            Slot* scratch, u16* out, int M, int N, int K, int experts, int token_tiles, int whole_tiles,
            int sharers, int stages) {
  extern __shared__ __align__(1024) u8 shared[];  // the copy engine's swizzle needs that alignment
  // The shuffle keeps the compiler from working this address out anew, slowly, at each step.
  u8* memory = WARPGROUPS ? static_cast<u8*>(__cvta_shared_to_generic(__shfl_sync(WHOLE_WARP, shared_address(shared), 0))) : shared;
  u64 *full = reinterpret_cast<u64*>(memory), *empty = full + MAX_STAGES, &delivered = empty[MAX_STAGES];
  Inputs* inputs = reinterpret_cast<Inputs*>(memory + 1024);
  Weights* weights = reinterpret_cast<Weights*>(inputs + stages);
  const int lane = threadIdx.x % 32, warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0);
  const int panels = (N + SIDE - 1) / SIDE, steps = (K + SIDE - 1) / SIDE;
  const u32 streamed_steps = (token_tiles * panels - whole_tiles) * steps;

  auto find = [&](int index) {
    const int2 place = locate<2048 / TOKENS>(index, token_tiles, panels);
    const int3 tokens = ROUTED ? route(ends, experts, place.x) : int3{0, TOKENS * place.x, M};
    const int first = SPLIT ? steps * blockIdx.x / gridDim.x : 0, end = SPLIT ? steps * (blockIdx.x + 1) / gridDim.x : steps;
    return Tile{place.y, tokens.x * panels + place.y, tokens.y, tokens.z, first, end};
  };

#if FINISH
  // A block takes FINISH octets of a streamed tile. Sharer b's share of the tile t lies in the slot b + t.
  auto sharer_of = [&](u32 step) { return int(((step + 1) * sharers - 1) / streamed_steps); };
  const int first = sharer_of(blockIdx.y * steps), last = sharer_of((blockIdx.y + 1) * steps - 1), octet = FINISH * blockIdx.x;
  Cursor cursor(out, N, find(whole_tiles + blockIdx.y), WARPS * octet + warp);
  wait_for_inputs();
  float4 sums[FINISH] = {};
  constexpr int AT_ONCE = 4;
  for (int base = first; base <= last; base += AT_ONCE) {
    Stored shares[AT_ONCE][FINISH + 1];
    UNROLL for (int i = 0; i < AT_ONCE; ++i) UNROLL for (int j = 0; j <= FINISH; ++j)
      shares[i][j] = base + i <= last ? scratch[base + i + blockIdx.y][j < FINISH ? octet + j : OCTETS][threadIdx.x] : Stored{};
    UNROLL for (int i = 0; i < AT_ONCE; ++i) UNROLL for (int j = 0; j < FINISH; ++j) add(sums[j], shares[i][j].values(shares[i][FINISH]));
  }
  UNROLL for (int j = 0; j < FINISH; ++j) cursor.store(sums[j]);
#else
  // A block's jobs are its whole tiles, and then its run of streamed steps, which may reach into two tiles.
  const int whole_jobs = (whole_tiles + gridDim.y - 1 - blockIdx.y) / gridDim.y;
  const bool streams = STREAMED && blockIdx.y < sharers;
  const int run_start = streams ? streamed_steps * blockIdx.y / sharers : 0, run_end = streams ? streamed_steps * (blockIdx.y + 1) / sharers : 0;
  const int jobs = SPLIT ? 1 : whole_jobs + (streams ? (run_end - 1) / steps - run_start / steps + 1 : 0);
  auto job = [&](int index) {
    if (!STREAMED || index < whole_jobs) return find(blockIdx.y + index * gridDim.y);
    const int streamed = run_start / steps + index - whole_jobs;
    Tile tile = find(whole_tiles + streamed);
    tile.first_step = max(run_start - streamed * steps, 0);
    tile.end_step = min(run_end - streamed * steps, steps);
    tile.slot = blockIdx.y + streamed;
    return tile;
  };

  if (threadIdx.x < stages) {
    set_up(full[threadIdx.x], !HOPPER ? PRODUCERS : X_GROUP ? 33 : 1);
    set_up(empty[threadIdx.x], CONSUMERS);
  }
#if SPLIT
  if (threadIdx.x == 32) {
    set_up(delivered, 1 + CONSUMERS);
    arrive_expecting(delivered, (OCTETS * WARPS - blockIdx.x + gridDim.x - 1) / gridDim.x * (gridDim.x - 1) * 512);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
#endif
  __syncthreads();
#if SPLIT
  if (OWN_INBOX) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");  // tells the others that this block has started
#endif

  auto fetch_weights = [&](int stage, const Tile& tile, int step, int thread) {
    const WeightTile* weight_tile = weight_tiles + u64(tile.stored_panel) * steps + step;
#if HOPPER
    if (thread) return;
    arrive_expecting(full[stage], sizeof(WeightTile) + sizeof(Inputs));
    if (token_tiles == 1) copy_bytes_once(&weights[stage].weight_tile, weight_tile, sizeof(WeightTile), full[stage]);
    else copy_bytes(&weights[stage].weight_tile, weight_tile, sizeof(WeightTile), full[stage]);
#else
    for (int i = 16 * thread; i < sizeof(WeightTile); i += 16 * PRODUCERS)
      copy_async<16>(reinterpret_cast<u8*>(&weights[stage]) + i, reinterpret_cast<const u8*>(weight_tile) + i);
#endif
  };
  // A consumer fetches the first lap's weights. If the producer did, and the kernel ahead were done already, the first
  // inputs would queue behind that whole lap. A barrier may count their bytes before it expects them.
  auto stages_ahead = [&] {
    if (!HOPPER || ROUTED) return 0;
    const Tile tile = job(0);
    return min(stages, tile.end_step - tile.first_step);
  };

  Turn turn;
  if (warp >= WARPS) {
#if HOPPER && PRODUCERS == 128
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
#endif
    const int thread = threadIdx.x - CONSUMERS;
    auto fetch_inputs = [&](int stage, int first_token, int step) {
      UNROLL for (int part = 0; part < X_TILES; ++part) {
        const int column = 128 * (X_TILES * step + part);
#if HOPPER
        if (thread == 0) copy_tile(inputs[stage].tiles[part], x_map, column, first_token, full[stage]);
#else
        for (int token = thread / 8, k = column + thread % 8 * 16; token < TOKENS; token += PRODUCERS / 8) {
          const bool valid = first_token + token < M && k < K * X_TILES;
          const u8* from = x + (valid ? u64(first_token + token) * K * X_TILES + k : 0);
          copy_async<16>(inputs[stage].tiles[part] + swizzled(token, thread % 8), from, valid);
        }
#endif
      }
#if X_GROUP
      for (int i = thread; i < RUNS * TOKENS; i += HOPPER ? 32 : PRODUCERS) {
        const u64 group = min(SIDE * step + i / TOKENS * RUN, K - 1) / X_GROUP;
        copy_async<4>(weights[stage].x_scales[0] + i, x_scales + group * M + min(first_token + i % TOKENS, M - 1));
      }
#endif
      if (!HOPPER || X_GROUP) arrive_after_copies(full[stage]);
    };

    if (!HOPPER || warp == WARPS) {
      int ahead = stages_ahead();
#if HOPPER
      asm volatile("prefetch.tensormap [%0];" ::"l"(&x_map) : "memory");
#endif
      wait_for_inputs();
      for (int index = 0; index < jobs; ++index) {
        const Tile tile = job(index);
        if (ROUTED && tile.first_token >= tile.end_token) continue;
        for (int step = tile.first_step; step < tile.end_step; ++step, turn.next(stages)) {
          if (ahead) --ahead;
          else wait(empty[turn.stage], turn.lap ^ 1), fetch_weights(turn.stage, tile, step, thread);
          fetch_inputs(turn.stage, tile.first_token, step);
          __syncwarp();  // a lane that fell a lap behind would misread the parity
        }
      }
      if (!HOPPER || X_GROUP) asm volatile("cp.async.wait_all;" ::: "memory");
    }
#if SPLIT
    if (!OWN_INBOX) arrive_in_cluster();
    wait_for_cluster();
#endif
  } else {
    if (const int ahead = warp ? 0 : stages_ahead()) {
      const Tile tile = job(0);
      for (int stage = 0; stage < ahead; ++stage) fetch_weights(stage, tile, tile.first_step + stage, lane);
      __syncwarp();
    }
#if HOPPER && PRODUCERS == 128
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
#endif
    wait_for_inputs();
    for (int index = 0; index < jobs; ++index) {
      const Tile tile = job(index);
      if (ROUTED && tile.first_token >= tile.end_token) continue;
      Total totals[PARTS][WIDTH / 2] = {};
      int last_stage = 0;
      __builtin_assume(tile.first_step < tile.end_step);  // or else the compiler may wait for each wgmma in turn
      _Pragma("unroll 1") for (int step = tile.first_step; step < tile.end_step; ++step, turn.next(stages)) {
        const Weights& here = weights[turn.stage];
        const u32 x_tiles = shared_address(&inputs[turn.stage]);
        Operand w[SLICES];
        wait(full[turn.stage], turn.lap);
#if PROMOTE
        constexpr int LENGTH = RUN ? RUN / 32 : SLICES;
        decode(w, here.weight_tile, 0), decode(w + 2, here.weight_tile, 1);
        UNROLL for (int run = 0; run < SLICES / LENGTH; ++run) UNROLL for (int part = 0; part < PARTS; ++part) {
          Sum sums[WIDTH / 2];
          begin_mma();
          multiply<WIDTH, LENGTH>(sums, w + run * LENGTH, x_tiles + 128 * WIDTH * part, run * LENGTH, false);
          commit_mma();
#if RUN
          const float2 rows = here.weight_tile.qparams[run][threadIdx.x / 4];
#else
          const float2 rows = {1.f, 1.f};
#endif
          wait_for_mma<0>();
          pin(sums);
          UNROLL for (int i = 0; i < WIDTH / 2; ++i) {
#if X_GROUP
            const float2 tokens = reinterpret_cast<const float2*>(here.x_scales[run])[WIDTH / 2 * part + i / 4 * 4 + lane % 4];
#else
            const float2 tokens = {1.f, 1.f};
#endif
            totals[part][i] += float(sums[i]) * (i % 2 ? tokens.y : tokens.x) * (i / 2 % 2 ? rows.y : rows.x);
          }
        }
        arrive(empty[turn.stage]);
#else
        // One half is decoded while the other is multiplied.
        UNROLL for (int half = 0; half < 2; ++half) {
          const int first = half * SLICES / 2;
          decode(w + first, here.weight_tile, half);
          begin_mma();
          UNROLL for (int part = 0; part < PARTS; ++part)
            multiply<WIDTH, SLICES / 2>(totals[part], w + first, x_tiles + 128 * (first / 4 * TOKENS + part * WIDTH), first % 4, true);
          commit_mma();
          wait_for_mma<1>();
          if (WARPGROUPS && half == 0 && step > tile.first_step) arrive(empty[last_stage]);
        }
        if (!WARPGROUPS) arrive(empty[turn.stage]);
        last_stage = turn.stage;
#endif
      }
#if WARPGROUPS && !PROMOTE
      wait_for_mma<0>();
      UNROLL for (int part = 0; part < PARTS; ++part) pin(totals[part]);
      arrive(empty[last_stage]);
#endif

      // Scaling is linear, so each share of K is scaled by itself, and only the first takes the offsets.
      const int n = SIDE * tile.panel + threadIdx.x / 4 * 2, pair = tile.stored_panel * (SIDE / 2) + threadIdx.x / 4;
      const bool leads = tile.first_step == 0;
      const float2 scales = RUN && !BYTE_SCALES ? float2{1.f, 1.f} : row_scales[pair];
      const int2 sums = X_BITS == 8 && ZEROS && leads ? row_sums[pair] : int2{};
      const float2 offsets = bias && leads ? float2{to_float(bias[min(n, N - 1)]), to_float(bias[min(n + 1, N - 1)])} : float2{};
      const int first_token = tile.first_token + lane % 4 * 2, tokens_left = M - first_token;
      const float *token_scales = x_scales + first_token, *token_zeros = x_zeros + first_token;
      float values[OCTETS][4];
      UNROLL for (int j = 0; j < OCTETS; ++j) UNROLL for (int i = 0; i < 4; ++i) {
        const int token = 8 * j + i % 2;
        Total total = totals[8 * j / WIDTH][4 * j % (WIDTH / 2) + i];
        if (X_BITS == 8 && ZEROS) total -= int(token < tokens_left ? token_zeros[token] : 0.f) * (i / 2 ? sums.y : sums.x);
        const float scale = (X_BITS == 8 && !X_GROUP && token < tokens_left ? token_scales[token] : 1.f) * (FP8_EMULATION_FACTOR * SHRINKAGE);
        values[j][i] = float(total) * (i / 2 ? scales.y : scales.x) * scale + (i / 2 ? offsets.y : offsets.x);
      }
      auto four = [&](int j) { return float4{values[j][0], values[j][1], values[j][2], values[j][3]}; };
#if !SPLIT
      if (STREAMED && tile.slot >= 0) {
        float peak = 0.f;
        UNROLL for (int j = 0; j < OCTETS; ++j) UNROLL for (int i = 0; i < 4; ++i) peak = fmaxf(peak, fabsf(values[j][i]));
        const float scale = Stored::scale_for(peak), inverse = 1.f / scale;
        UNROLL for (int j = 0; j < OCTETS; ++j) scratch[tile.slot][j][threadIdx.x] = Stored::of(four(j), inverse);
        scratch[tile.slot][OCTETS][threadIdx.x] = Stored::of_scale(scale);
      } else {
        Cursor cursor(out, N, tile, warp);
        UNROLL for (int j = 0; j < OCTETS; ++j) cursor.store(four(j));
      }
#else
      // Units are dealt to the blocks in turn. A large inbox takes the ring's place, once all are done with it.
      float4* inbox = OWN_INBOX ? reinterpret_cast<float4*>(weights + stages) : reinterpret_cast<float4*>(inputs);
      const u32 inverse = (1 << 16) / gridDim.x + 1;
      if (!OWN_INBOX) arrive_in_cluster();
      wait_for_cluster();
      UNROLL for (int j = 0; j < OCTETS; ++j) {
        const u32 unit = WARPS * j + warp, round = unit * inverse >> 16, rank = unit - round * gridDim.x;
        float4* place = inbox + (round * gridDim.x + blockIdx.x) * 32 + lane;
        if (rank == blockIdx.x) *place = four(j);
        else send(place, rank, four(j), delivered);
      }
      arrive(delivered);
      wait(delivered, 0);
      for (int round = warp, unit; (unit = round * gridDim.x + blockIdx.x) < OCTETS * WARPS; round += WARPS)
        Cursor(out, N, tile, unit).store(add_shares(inbox + round * gridDim.x * 32));
#endif
    }
  }
#endif
}
