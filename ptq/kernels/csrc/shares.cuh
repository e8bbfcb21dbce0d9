// A block's share of a tile's sums, on its way to the block that adds all shares up.

INLINE void add(float4& sum, float4 share) { sum.x += share.x, sum.y += share.y, sum.z += share.z, sum.w += share.w; }

// Through global memory. Writing sets the pace there, so for a bfloat16 output, which keeps 8 bits of a sum, shares go
// as float16, which keeps 11. Each thread divides all of its values by one power of two, to bring them into range.
#if BF16
struct alignas(8) Stored {
  u32 low, high;

  INLINE static float scale_for(float peak) { return fmaxf(__uint_as_float(__float_as_uint(peak) & 0x7f800000) * 0x1p-14f, 0x1p-100f); }
  INLINE static Stored of_scale(float scale) { return {__float_as_uint(scale), 0}; }
  INLINE static Stored of(float4 v, float inverse) {
    Stored stored;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(stored.low) : "f"(v.x * inverse), "f"(v.y * inverse));
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(stored.high) : "f"(v.z * inverse), "f"(v.w * inverse));
    return stored;
  }
  INLINE float4 values(const Stored& scale) const {
    auto value = [&](u16 half) {
      float number;
      asm("cvt.f32.f16 %0, %1;" : "=f"(number) : "h"(half));
      return number * __uint_as_float(scale.low);
    };
    return {value(low), value(low >> 16), value(high), value(high >> 16)};
  }
};
#else
struct Stored {
  float4 exact;

  INLINE static float scale_for(float) { return 1.f; }
  INLINE static Stored of_scale(float) { return {}; }
  INLINE static Stored of(float4 v, float) { return {v}; }
  INLINE float4 values(const Stored&) const { return exact; }
};
#endif

// Within a cluster, through shared memory.
#if SPLIT
INLINE void arrive_in_cluster() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
INLINE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Writes to the same place in the block `rank`, and counts the bytes on its barrier.
INLINE void send(float4* to, u32 rank, float4 v, u64& barrier) {
  asm volatile("{ .reg .b32 there, counter; mapa.shared::cluster.u32 there, %0, %2; mapa.shared::cluster.u32 counter, %1, %2;"
               "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [there], {%3,%4,%5,%6}, [counter]; }"
               ::"r"(shared_address(to)), "r"(shared_address(&barrier)), "r"(rank), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w) : "memory");
}

INLINE float4 add_shares(const float4* shares) {
  float4 sum = {};
  _Pragma("unroll 4") for (int rank = 0; rank < gridDim.x; ++rank) add(sum, shares[32 * rank + threadIdx.x % 32]);
  return sum;
}
#endif
