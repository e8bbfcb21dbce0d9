// gemm.cu's work for many tokens on Hopper, where both sides have 8 bits and need no decoding.
// RUN is 0 or 128; if 128, a weight tile has one scale. N is a multiple of 8.
//
// Here x is the larger operand, so a thread needs the scales of only two tokens. Blocks are persistent.
// In each, one thread has the copy engine fill a ring of stages, and two warpgroups multiply 64 tokens
// each by PANELS of 128 rows.

#include "pipeline.cuh"
#include "tensor_cores.cuh"
#include "weights.cuh"

constexpr int TOKENS = 128, ROWS = SIDE * PANELS;

#define PROMOTE (X_FLOAT || RUN)  // as in gemm.cu
#if PROMOTE
using Total = float;
#else
using Total = int;
#endif

struct Shared {
  struct {
    u8 x[TOKENS][SIDE], w[ROWS][SIDE];
  } stages[STAGES];
  u32 staging[WARPS][16][36];  // 16 tokens x 64 outputs, padded to spread the banks
  u64 full[STAGES], empty[STAGES];
};

// Starts sums[64 x 128] += x * w^T over one stage.
INLINE void multiply_stage(Sum (&sums)[64], const void* x, const void* w) {
  UNROLL for (int slice = 0; slice < SLICES; ++slice)
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %66, 0; wgmma.mma_async.sync.aligned.m64n128k32." SUM_TYPE "." X_TYPE
                 "." W_TYPE " {" NAMES_64 "}, %64, %65, add" FACTORS "; }"
                 : SUMS_64(0)
                 : "l"(describe(shared_address(x), slice)), "l"(describe(shared_address(w), slice)), "r"(1));
}

// A warp's 16 tokens of a stage. From registers they serve every panel, and leave shared memory to the weights.
INLINE void load_tokens(Operand (&slices)[SLICES], const void* x, int warp) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int i = 0; i < SLICES; ++i)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(slices[i][0]), "=r"(slices[i][1]), "=r"(slices[i][2]), "=r"(slices[i][3])
                 : "r"(shared_address(x) + swizzled(16 * warp + lane % 16, 2 * i + lane / 16)) : "memory");
}

// The warpgroups take turns at the tensor cores, so that one scales its sums while the other multiplies.
INLINE void wait_for_turn(int warpgroup) { asm volatile("bar.sync %0, 256;" ::"r"(1 + warpgroup) : "memory"); }
INLINE void end_turn(int warpgroup) { asm volatile("bar.arrive %0, 256;" ::"r"(2 - warpgroup) : "memory"); }

extern "C" __global__ void __launch_bounds__(32 * WARPS + 128, 1)
    large_gemm(const __grid_constant__ TensorMap x, const float* x_scales, const float* x_zeros, const WeightTile* weight_tiles,
                 const float* w_scales, const int* w_sums, const u16* bias, u16* out, int M, int N, int K) {
  extern __shared__ u8 unaligned[];
  Shared& shared = *reinterpret_cast<Shared*>(unaligned + (-shared_address(unaligned) & 1023));
  const int lane = threadIdx.x % 32, warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0), g = lane / 4, t = lane % 4;
  const int token_tiles = (M + TOKENS - 1) / TOKENS, row_tiles = (N + ROWS - 1) / ROWS, steps = (K + SIDE - 1) / SIDE;

  // A tile's first token and first row.
  auto find = [&](int tile) {
    const int2 place = locate<16>(tile, token_tiles, row_tiles);
    return int2{TOKENS * place.x, ROWS * place.y};
  };
  auto panel_at = [&](int row) { return weight_tiles + u64(min(row, N - 1) / SIDE) * steps; };

  if (threadIdx.x < STAGES) set_up(shared.full[threadIdx.x], 1), set_up(shared.empty[threadIdx.x], WARPS);
  __syncthreads();
  wait_for_inputs();

  Turn turn;
  if (warp >= WARPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == WARPS && lane == 0)
      for (int tile = blockIdx.x; tile < token_tiles * row_tiles; tile += gridDim.x) {
        const int2 first = find(tile);
        for (int step = 0; step < steps; ++step, turn.next(STAGES)) {
          const int s = turn.stage;
          wait(shared.empty[s], turn.lap ^ 1);
          arrive_expecting(shared.full[s], sizeof(shared.stages[s]));
          copy_tile(shared.stages[s].x, x, step * SIDE, first.x, shared.full[s]);
          UNROLL for (int p = 0; p < PANELS; ++p)
            copy_bytes(shared.stages[s].w[SIDE * p], panel_at(first.y + SIDE * p) + step, SIDE * SIDE, shared.full[s]);
        }
      }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    if (PROMOTE && warp / 4 == 1) end_turn(1);
    for (int tile = blockIdx.x; tile < token_tiles * row_tiles; tile += gridDim.x) {
      const int2 first = find(tile);
      const int tokens[2] = {min(first.x + 16 * warp + g, M - 1), min(first.x + 16 * warp + g + 8, M - 1)};
      Total totals[PANELS][64] = {};
#if PROMOTE
      // Scales are asked for a step ahead: they take longer to come than an mma takes.
      float coming[2 + PANELS];
      auto ask = [&](int step) {
        UNROLL for (int i = 0; i < 2; ++i) coming[i] = X_GROUP ? x_scales[u64(step) * M + tokens[i]] : 1.f;
#if RUN
        UNROLL for (int p = 0; p < PANELS; ++p) coming[2 + p] = panel_at(first.y + SIDE * p)[step].qparams[0][0].x;
#endif
      };
      ask(0);
      for (int step = 0; step < steps; ++step, turn.next(STAGES)) {
        const auto& stage = shared.stages[turn.stage];
        float scales[PANELS][2];
        Operand slices[SLICES];
        wait(shared.full[turn.stage], turn.lap);
        load_tokens(slices, stage.x, warp);
        UNROLL for (int p = 0; p < PANELS; ++p) {
          Sum sums[64];
          wait_for_turn(warp / 4);
          begin_mma();
          multiply<SIDE, SLICES>(sums, slices, shared_address(stage.w[SIDE * p]), 0, false);
          commit_mma();
          end_turn(warp / 4);
          if (p == 0) {
            UNROLL for (int i = 0; i < 2 * PANELS; ++i) scales[i / 2][i % 2] = coming[i % 2] * (RUN ? coming[2 + i / 2] : 1.f);
            ask(min(step + 1, steps - 1));
          }
          wait_for_mma<0>();
          pin(sums);
          if (p == PANELS - 1 && lane == 0) arrive(shared.empty[turn.stage]);
          UNROLL for (int i = 0; i < 64; ++i) totals[p][i] += float(sums[i]) * scales[p][i / 2 % 2];
        }
      }
#else
      int last_stage = 0;
      for (int step = 0; step < steps; ++step, last_stage = turn.stage, turn.next(STAGES)) {
        const auto& stage = shared.stages[turn.stage];
        wait(shared.full[turn.stage], turn.lap);
        begin_mma();
        UNROLL for (int p = 0; p < PANELS; ++p) multiply_stage(totals[p], stage.x[64 * (warp / 4)], stage.w[SIDE * p]);
        commit_mma();
        wait_for_mma<1>();
        if (step && lane == 0) arrive(shared.empty[last_stage]);
      }
      wait_for_mma<0>();
      UNROLL for (int p = 0; p < PANELS; ++p) pin(totals[p]);
      if (lane == 0) arrive(shared.empty[last_stage]);
#endif

      // Each warp turns its outputs over in shared memory, so as to store whole 128-byte lines.
      float token_scales[2];
      int token_zeros[2];
      UNROLL for (int i = 0; i < 2; ++i) {
        token_scales[i] = X_GROUP ? 1.f : x_scales[tokens[i]];
        token_zeros[i] = ZEROS ? int(x_zeros[tokens[i]]) : 0;
      }
      UNROLL for (int part = 0; part < 2 * PANELS; ++part) {
        UNROLL for (int j = 0; j < 8; ++j) {
          const int n = min(first.y + 64 * part + 8 * j, N - 8) + 2 * t;
          const float2 scales = RUN ? float2{1.f, 1.f} : __ldg(reinterpret_cast<const float2*>(w_scales + n));
          const int2 sums = ZEROS ? __ldg(reinterpret_cast<const int2*>(w_sums + n)) : int2{};
          const float2 offsets = bias ? float2{to_float(__ldg(bias + n)), to_float(__ldg(bias + n + 1))} : float2{};
          UNROLL for (int i = 0; i < 2; ++i) {
            const Total* pair = &totals[part / 2][32 * (part % 2) + 4 * j + 2 * i];
            shared.staging[warp][g + 8 * i][4 * j + t] =
                to_halves(float(pair[0] - token_zeros[i] * sums.x) * (scales.x * token_scales[i]) + offsets.x,
                          float(pair[1] - token_zeros[i] * sums.y) * (scales.y * token_scales[i]) + offsets.y);
          }
        }
        __syncwarp();
        UNROLL for (int i = 0; i < 4; ++i) {
          const int row = 4 * i + lane / 8, token = first.x + 16 * warp + row, n = first.y + 64 * part + 8 * (lane % 8);
          if (token < M && n < N)
            *reinterpret_cast<uint4*>(out + u64(token) * N + n) =
                *reinterpret_cast<const uint4*>(&shared.staging[warp][row][4 * (lane % 8)]);
        }
        __syncwarp();
      }
    }
    if (PROMOTE && warp / 4 == 0) wait_for_turn(0);  // the last one that was offered
  }
}
