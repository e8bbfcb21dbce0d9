// Put ahead of every kernel. Inline PTX stands in for CUDA's headers, which users may not have.
// BF16 says which 16-bit float the activations are.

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

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Starts a copy to shared memory. Unless `valid`, it reads nothing and writes zeros.
template <int BYTES>
INLINE void copy_async(void* to, const void* from, bool valid = true) {
  const u32 address = shared_address(to), size = valid ? BYTES : 0;
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(size) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(address), "l"(from), "r"(size), "n"(BYTES)
                 : "memory");
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int STILL_PENDING>
INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(STILL_PENDING) : "memory");
}

// Lets the next kernel start fetching its weights, then waits until the previous kernel is done.
INLINE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// sums[16 x 8] += a[16 x 16] * b[16 x 8]
INLINE void mma_halves(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

#ifdef MANTISSA_BITS
// The nearest code of a type with EXPONENT_BITS (0 for integers) and MANTISSA_BITS, ties to even.
INLINE float nearest_code(float value, float lowest, float highest) {
#if !EXPONENT_BITS && !MANTISSA_BITS
  return copysignf(1.f, value);
#endif
  value = fminf(fmaxf(value, lowest), highest);
  // Adding a number whose last place is one step rounds to that step.
#if EXPONENT_BITS
  constexpr float SMALLEST_NORMAL = 4.f / (1 << (1 << (EXPONENT_BITS - 1)));
  const float binade = fmaxf(__uint_as_float(__float_as_uint(value) & 0x7f800000), SMALLEST_NORMAL);
  const float large = binade * (0x1.8p23f / (1 << MANTISSA_BITS));
#else
  constexpr float large = 0x1.8p23f;
#endif
  return __fsub_rn(__fadd_rn(value, large), large);
}
#endif
