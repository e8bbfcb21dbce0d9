// One step of refine.py's least squares: a warp moves one row's scale in `group`, if that lowers the loss.
//
// levels, weighted, errors [rows, K]    pushes [rows, width]    slopes, curvatures, scales [rows, K / width]

#include "grid.cuh"

extern "C" __global__ void __launch_bounds__(128)
    fit_scale(const float* levels, const float* weighted, const float* slopes, const float* curvatures, float* scales,
              float* errors, int rows, int K, int width, float largest_scale, const float* pushes, int group) {
  const u64 row = 4 * blockIdx.x + threadIdx.x / 32, first = row * K + group * width, place = row * (K / width) + group;
  if (row >= rows) return;
  const float scale = scales[place], curvature = curvatures[place];
  float slope = 0.f;
  for (int i = threadIdx.x % 32; i < width; i += 32) slope += pushes[row * width + i] * weighted[first + i];
  UNROLL for (int gap = 16; gap; gap /= 2) slope += __shfl_xor_sync(WHOLE_WARP, slope, gap);
  slope += slopes[place];
  const float fitted = snap_scale(scale + slope / fmaxf(curvature, 1e-20f), largest_scale), step = fitted - scale;
  if (!(step * (step * curvature - 2 * slope) < 0) || (fitted < 0) != (scale < 0)) return;
  for (int i = threadIdx.x % 32; i < width; i += 32) errors[first + i] -= levels[first + i] * step;
  __syncwarp();
  if (threadIdx.x % 32 == 0) scales[place] = fitted;
}
