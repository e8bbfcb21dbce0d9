// The product of eight_bit.cu for many tokens on Hopper, with the same constants and arguments.
// GROUP is 0 or 128; if 128, each 128 rows share their scales too. N is a multiple of 8.
//
// Blocks are persistent. In each, one thread has the copy engine fill a ring of stages, and two
// warpgroups multiply 64 tokens each by PANELS of 128 rows.

constexpr int TOKENS = 128, ROWS = 128 * PANELS, DEPTH = 128, CONSUMER_WARPS = 8;
constexpr int BAND = 16;  // token tiles that are walked together, so that both operands stay in L2

#if EXPONENT_BITS
using Sum = float;
#define SUM "+f"
#else
using Sum = int;
#define SUM "+r"
#endif
#if EXPONENT_BITS || GROUP
using Total = float;
#else
using Total = int;
#endif

struct alignas(64) TensorMap {
  u64 opaque[16];
};

struct Shared {
  struct {
    u8 x[TOKENS][DEPTH], w[ROWS][DEPTH];
  } stages[STAGES];
  u32 staging[CONSUMER_WARPS][16][36];  // 16 tokens x 64 outputs, padded to spread the banks
  u64 full[STAGES], empty[STAGES];
};

INLINE void wait(u64& barrier, u32 parity) {
  asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN; }"
               ::"r"(shared_address(&barrier)), "r"(parity) : "memory");
}

INLINE void arrive(u64& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

INLINE void copy_tile(void* to, const TensorMap& map, int column, int row, u64& barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               ::"r"(shared_address(to)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier)) : "memory");
}

// Rows of 128 bytes under the 128-byte swizzle, 1,024 bytes from one set of eight to the next.
INLINE u64 describe(const void* tile) { return u64(1) << 62 | u64(1024 >> 4) << 32 | (shared_address(tile) & 0x3ffff) >> 4; }

#define EIGHT(i) SUM(d[i]), SUM(d[i + 1]), SUM(d[i + 2]), SUM(d[i + 3]), SUM(d[i + 4]), SUM(d[i + 5]), SUM(d[i + 6]), SUM(d[i + 7])
#define SUMS EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24), EIGHT(32), EIGHT(40), EIGHT(48), EIGHT(56)
#if EXPONENT_BITS == 0
#define TYPES "s32.s8.s8"
#define FACTORS ""
#elif EXPONENT_BITS == 4
#define TYPES "f32.e4m3.e4m3"
#define FACTORS ", 1, 1"
#else
#define TYPES "f32.e4m3.e5m2"
#define FACTORS ", 1, 1"
#endif

// Starts d[64 x 128] = x * w^T over one stage, added to d if `accumulate`.
INLINE void multiply(Sum (&d)[64], const void* x, const void* w, bool accumulate) {
  UNROLL for (int k = 0; k < DEPTH; k += 32)
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %66, 0; wgmma.mma_async.sync.aligned.m64n128k32." TYPES
                 " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,"
                 "%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,"
                 "%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, %64, %65, add" FACTORS "; }"
                 : SUMS
                 : "l"(describe(x) + k / 16), "l"(describe(w) + k / 16), "r"(int(accumulate || k)));
}

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int STILL_PENDING>
INLINE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_PENDING) : "memory");
}
// Keeps the compiler from reading the sums ahead of the wait.
INLINE void pin(Sum (&d)[64]) { asm volatile("" : SUMS::"memory"); }

// The first token and first row of a tile.
INLINE int2 locate(int tile, int token_tiles, int row_tiles) {
  const int band = tile / (BAND * row_tiles), inside = tile % (BAND * row_tiles);
  const int height = min(BAND, token_tiles - band * BAND);
  return {(band * BAND + inside % height) * TOKENS, inside / height * ROWS};
}

extern "C" __global__ void __launch_bounds__(32 * CONSUMER_WARPS + 128, 1)
    eight_bit_hopper(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w, const float* x_scales,
                     const float* x_zeros, const float* w_scales, const int* w_sums, const u16* bias, u16* out, int M,
                     int N, int K) {
  extern __shared__ u8 unaligned[];
  Shared& shared = *reinterpret_cast<Shared*>(unaligned + (-shared_address(unaligned) & 1023));
  const int lane = threadIdx.x % 32, warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0), g = lane / 4, t = lane % 4;
  const int token_tiles = (M + TOKENS - 1) / TOKENS, row_tiles = (N + ROWS - 1) / ROWS, steps = (K + DEPTH - 1) / DEPTH;

  if (threadIdx.x < STAGES) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(&shared.full[threadIdx.x])));
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&shared.empty[threadIdx.x])), "n"(CONSUMER_WARPS));
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  __syncthreads();
  wait_for_inputs();

  u32 turn = 0;  // counts stages across tiles
  if (warp >= CONSUMER_WARPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == CONSUMER_WARPS && lane == 0)
      for (int tile = blockIdx.x; tile < token_tiles * row_tiles; tile += gridDim.x) {
        const int2 first = locate(tile, token_tiles, row_tiles);
        for (int step = 0; step < steps; ++step, ++turn) {
          const int s = turn % STAGES;
          wait(shared.empty[s], (turn / STAGES + 1) % 2);
          asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                       ::"r"(shared_address(&shared.full[s])), "n"((TOKENS + ROWS) * DEPTH) : "memory");
          copy_tile(shared.stages[s].x, x, step * DEPTH, first.x, shared.full[s]);
          copy_tile(shared.stages[s].w, w, step * DEPTH, first.y, shared.full[s]);
        }
      }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    for (int tile = blockIdx.x; tile < token_tiles * row_tiles; tile += gridDim.x) {
      const int2 first = locate(tile, token_tiles, row_tiles);
      const int tokens[2] = {min(first.x + 16 * warp + g, M - 1), min(first.x + 16 * warp + g + 8, M - 1)};
      Total totals[PANELS][64] = {};
      for (int step = 0; step < steps; ++step, ++turn) {
        const int s = turn % STAGES;
        const void* inputs = shared.stages[s].x[64 * (warp / 4)];
#if EXPONENT_BITS || GROUP
        // FP8 tensor cores keep few bits of a running sum, so each stage is added up in float32.
        float token_scales[2], panel_scales[PANELS];
        UNROLL for (int i = 0; i < 2; ++i) token_scales[i] = X_GROUPS ? x_scales[u64(step) * M + tokens[i]] : 1.f;
        UNROLL for (int p = 0; p < PANELS; ++p)
          panel_scales[p] = GROUP ? w_scales[u64(step) * N + min(first.y + 128 * p, N - 1)] : 1.f;
        wait(shared.full[s], turn / STAGES % 2);
        UNROLL for (int p = 0; p < PANELS; ++p) {
          Sum sums[64];
          begin_products();
          multiply(sums, inputs, shared.stages[s].w[128 * p], false);
          commit_products();
          wait_for_products<0>();
          pin(sums);
          if (p == PANELS - 1 && lane == 0) arrive(shared.empty[s]);
          const float scales[2] = {token_scales[0] * panel_scales[p], token_scales[1] * panel_scales[p]};
          UNROLL for (int i = 0; i < 64; ++i) totals[p][i] += float(sums[i]) * scales[i / 2 % 2];
        }
      }
#else
        wait(shared.full[s], turn / STAGES % 2);
        begin_products();
        UNROLL for (int p = 0; p < PANELS; ++p) multiply(totals[p], inputs, shared.stages[s].w[128 * p], true);
        commit_products();
        wait_for_products<1>();
        if (step && lane == 0) arrive(shared.empty[(turn - 1) % STAGES]);
      }
      wait_for_products<0>();
      UNROLL for (int p = 0; p < PANELS; ++p) pin(totals[p]);
      if (lane == 0) arrive(shared.empty[(turn - 1) % STAGES]);
#endif

      // Each warp turns its outputs over in shared memory, so as to store whole 128-byte lines.
      float token_scales[2];
      int token_zeros[2];
      UNROLL for (int i = 0; i < 2; ++i) {
        token_scales[i] = X_GROUPS ? 1.f : x_scales[tokens[i]];
        token_zeros[i] = ZEROS ? int(x_zeros[tokens[i]]) : 0;
      }
      UNROLL for (int part = 0; part < 2 * PANELS; ++part) {
        UNROLL for (int j = 0; j < 8; ++j) {
          const int n = min(first.y + 64 * part + 8 * j, N - 8) + 2 * t;
          const float2 scales = GROUP ? float2{1.f, 1.f} : __ldg(reinterpret_cast<const float2*>(w_scales + n));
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
  }
}
