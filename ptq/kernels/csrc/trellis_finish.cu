// Adds up trellis_gemm.cu's shares in a fixed order, then mixes and scales the outputs. A warp takes one token's panel.
//
// STRIDE    of a panel's outputs: 2 where a gate's alternate with its values
// GATED     the gate's panels come first, and out[M, N / 2] = silu(gate) * value
//
// sums [M, panels, shares, 128]    output_scales [experts, panels, 128]    bias [N]    out [M, N]

#include "trellis.cuh"

constexpr int SHARES_AT_ONCE = 16;  // their loads wait together

INLINE int expert_of(const int* ends, int experts, int token) {
  int earlier = 0;
  for (int expert = threadIdx.x % 32; expert < experts; expert += 32) earlier += ends[expert] <= token;
  return __reduce_add_sync(WHOLE_WARP, earlier);
}

INLINE void finish_panel(const float4* sums, int shares, const FourHalves& scales, const u16* bias, const Panel& panel,
                         float (&values)[4]) {
  const int lane = threadIdx.x % 32;
  for (int first = 0; first < shares; first += SHARES_AT_ONCE) {
    float4 loaded[SHARES_AT_ONCE];
    UNROLL for (int i = 0; i < SHARES_AT_ONCE; ++i) loaded[i] = first + i < shares ? sums[32 * (first + i) + lane] : float4{};
    UNROLL for (const float4& sum : loaded) values[0] += sum.x, values[1] += sum.y, values[2] += sum.z, values[3] += sum.w;
  }
  hadamard_in_warp(values);
  UNROLL for (int i = 0; i < 4; ++i) {
    values[i] *= float16_value(scales.values[i]);
    if (bias && 4 * lane + i < panel.outputs) values[i] += to_float(bias[panel.first_output + STRIDE * (4 * lane + i)]);
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    trellis_finish(const float4* sums, const FourHalves* __restrict__ output_scales, const u16* bias,
                   const Panel* __restrict__ table, const int* ends, u16* out, int M, int N, int panels, int shares,
                   int experts) {
  constexpr int PARTS = GATED ? 2 : 1;
  const int lane = threadIdx.x % 32, job = blockIdx.x * WARPS + threadIdx.x / 32, own_panels = panels / PARTS;
  const int token = job / own_panels, first = job % own_panels;
  Panel parts[PARTS];
  UNROLL for (int part = 0; part < PARTS; ++part) parts[part] = table[first + part * own_panels];
  wait_for_inputs();
  if (token >= M) return;
  output_scales += (ends ? expert_of(ends, experts, token) : 0) * panels * 32 + lane;
  float values[PARTS][4] = {};
  UNROLL for (int part = 0; part < PARTS; ++part) {
    const int panel = first + part * own_panels;
    const FourHalves scales = output_scales[32 * panel];
    finish_panel(sums + (u64(token) * panels + panel) * shares * 32, shares, scales, bias, parts[part], values[part]);
  }
  UNROLL for (int i = 0; i < 4; ++i) {
    const float gate = values[0][i], value = GATED ? gate / (1.f + __expf(-gate)) * values[PARTS - 1][i] : gate;
    const u64 place = u64(token) * N + parts[0].first_output + STRIDE * (4 * lane + i);
    if (4 * lane + i < parts[0].outputs) out[place / PARTS] = to_half(value);
  }
}
