// Put ahead of every kernel. Inline PTX stands in for CUDA's headers, which users may not have.
// BF16 says which 16-bit float the activations are.

#pragma nv_diag_error 193  // or `#if` would take the name of a constexpr for 0

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

constexpr u32 WHOLE_WARP = 0xffffffffu;

#ifndef BF16
#define BF16 0
#endif
#if BF16
#define HALF "bf16"
#else
#define HALF "f16"
#endif

INLINE float to_float(u16 half) {
#if BF16
  return __uint_as_float(u32(half) << 16);
#else
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
#endif
}

INLINE u32 to_halves(float low, float high) {
  u32 pair;
  asm("cvt.rn." HALF "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE u16 to_half(float value) { return u16(to_halves(value, 0.f)); }

// SM80 has no other bf16 arithmetic than this.
INLINE u32 fma_halves(u32 a, u32 b, u32 c) {
  u32 result;
  asm("fma.rn." HALF "x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

INLINE float silu(float x) { return __fdividef(x, 1.f + __expf(-x)); }

// Lets the next kernel start fetching its weights, then waits until the previous kernel is done.
INLINE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Eight 16-bit floats, as one load brings them.
INLINE void unpack(const uint4& chunk, float (&values)[8]) {
  const u32 words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
  UNROLL for (int i = 0; i < 8; ++i) values[i] = to_float(u16(words[i / 2] >> 16 * (i % 2)));
}

INLINE uint4 pack(const float (&v)[8]) {
  return {to_halves(v[0], v[1]), to_halves(v[2], v[3]), to_halves(v[4], v[5]), to_halves(v[6], v[7])};
}

// Over each set of so many neighbouring lanes.
template <int LANES = 32>
INLINE float sum_over_lanes(float value) {
  UNROLL for (int gap = LANES / 2; gap; gap /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, gap);
  return value;
}
