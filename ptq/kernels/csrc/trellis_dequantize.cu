// The dense weight of a trellis. A block takes 128 x 128 of it: each thread mixes one row, and then one column.
//
// rings [panels, K / 16, 8 tiles]    input_scales [layers, K]    output_scales [panels, 128]    dense [N, K]

#include "trellis.cuh"

extern "C" __global__ void __launch_bounds__(SIDE)
    trellis_dequantize(const u32* __restrict__ rings, const u16* __restrict__ input_scales,
                       const u16* __restrict__ output_scales, const Panel* __restrict__ table, u16* __restrict__ dense, int K) {
  extern __shared__ float square[][SIDE + 1];  // the padding spreads a column over the banks
  __shared__ float row_scales[SIDE];
  const int thread = threadIdx.x, lane = thread % 32, column = SIDE * blockIdx.x + thread;
  const Panel panel = table[blockIdx.y];
  rings += (u64(blockIdx.y) * gridDim.x + blockIdx.x) * TILES * TILES * TILE_WORDS;
  row_scales[thread] = float16_value(output_scales[SIDE * blockIdx.y + thread]);

  const RingReader reader;
  _Pragma("unroll 8") for (int tile = thread / 32; tile < TILES * TILES; tile += SIDE / 32) {
    u32 pairs[4];
    reader.decode(rings + tile * TILE_WORDS, pairs);
    UNROLL for (int p = 0; p < 4; ++p) {
      float* place = &square[tile % TILES * 16 + lane / 4 + p / 2 * 8][tile / TILES * 16 + lane % 4 * 2 + p % 2 * 8];
      place[0] = float16_value(pairs[p]), place[1] = float16_value(pairs[p] >> 16);
    }
  }
  __syncthreads();
  float values[SIDE];
  UNROLL for (int i = 0; i < SIDE; ++i) values[i] = square[thread][i];
  hadamard_in_thread(values);
  UNROLL for (int i = 0; i < SIDE; ++i) square[thread][i] = values[i];
  __syncthreads();
  UNROLL for (int i = 0; i < SIDE; ++i) values[i] = square[i][thread];
  hadamard_in_thread(values);
  const float scale = float16_value(input_scales[u64(panel.layer) * K + column]) / SIDE;
  dense += u64(panel.first_output) * K + column;
  UNROLL for (int i = 0; i < SIDE; ++i)
    if (i < panel.outputs) dense[u64(STRIDE * i) * K] = to_half(values[i] * scale * row_scales[i]);
}
