// Attention of one new token in each sequence, over the cache up to `position`.
//
// A block takes GROUP query heads that share their keys. Within it, a reader is the LANES threads that hold one
// position's channels, AT_ONCE positions at a time. With SPLIT, a cluster's blocks take turns at the positions.
// Only the newest key and value depend on the kernels just ahead, so the others are fetched while those run.

constexpr int WARPS = THREADS / 32, LANES = HEAD / 8, READERS = THREADS / LANES, TURN = READERS * AT_ONCE, MAX_SPLITS = 8;
constexpr float NO_SCORE = -1e30f, LOG2_E = 1.44269504f;

// A softmax over some positions: the sums are of 2^(score - peak), with the values and without.
struct alignas(16) Share {
  float sums[HEAD], total, peak;
};

// One channel of the softmax over all the shares' positions.
struct Joined {
  float sum = 0.f, total = 0.f, peak = NO_SCORE;

  template <int CAPACITY>
  INLINE Joined(const Share (&shares)[CAPACITY], int count, int channel) {
    UNROLL for (int i = 0; i < CAPACITY; ++i) if (i < count) peak = fmaxf(peak, shares[i].peak);
    UNROLL for (int i = 0; i < CAPACITY; ++i) if (i < count) {
      const float weight = exp2f(shares[i].peak - peak);
      total += weight * shares[i].total;
      sum += weight * shares[i].sums[channel];
    }
  }
};

#if SPLIT
INLINE void store_in_first_block(float& place, float value) {
  asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, 0; st.shared::cluster.f32 [there], %1; }"
               ::"r"(u32(__cvta_generic_to_shared(&place))), "f"(value) : "memory");
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS)
    attention(const uint4* queries, const uint4* keys, const uint4* values, const u64* position, u16* out, int heads_per_key,
              int capacity, int splits, float scale) {
  __shared__ Share by_warp[GROUP][WARPS];
  const int lane = threadIdx.x % LANES, reader = threadIdx.x / LANES;
  const int split = blockIdx.x % splits, first_head = blockIdx.x / splits * GROUP, last = *position;
  const u64 start = u64(first_head / heads_per_key) * capacity * LANES + lane;
#if SPLIT
  __shared__ Share by_block[GROUP][MAX_SPLITS];
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");  // tells the others that this block has started
#endif

  uint4 key[AT_ONCE] = {}, value[AT_ONCE] = {};
  int base = TURN * split;
  auto fetch = [&](int from, int to) {
    UNROLL for (int i = 0; i < AT_ONCE; ++i)
      if (const int place = base + READERS * i + reader; from <= place && place <= to)
        key[i] = __ldcg(keys + start + place * LANES), value[i] = __ldcg(values + start + place * LANES);
  };
  fetch(0, last - 1);
  wait_for_inputs();
  fetch(last, last);

  float query[GROUP][8], sums[GROUP][8] = {}, peaks[GROUP], totals[GROUP] = {};
  UNROLL for (int g = 0; g < GROUP; ++g) {
    unpack(queries[u64(first_head + g) * LANES + lane], query[g]);
    peaks[g] = NO_SCORE;
  }
  for (; base <= last; base += TURN * splits, fetch(0, last)) {
    float scores[GROUP][AT_ONCE], channels[8];
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      unpack(key[i], channels);
      UNROLL for (int g = 0; g < GROUP; ++g) {
        float product = 0.f;
        UNROLL for (int c = 0; c < 8; ++c) product += query[g][c] * channels[c];
        product = sum_over_lanes<LANES>(product) * (scale * LOG2_E);
        scores[g][i] = base + READERS * i + reader <= last ? product : 2 * NO_SCORE;
      }
    }
    UNROLL for (int g = 0; g < GROUP; ++g) {
      const float earlier = peaks[g];
      UNROLL for (int i = 0; i < AT_ONCE; ++i) peaks[g] = fmaxf(peaks[g], scores[g][i]);
      // A warp's readers keep one peak, so that their sums can simply be added.
      UNROLL for (int gap = LANES; gap < 32; gap *= 2) peaks[g] = fmaxf(peaks[g], __shfl_xor_sync(WHOLE_WARP, peaks[g], gap));
      const float decay = exp2f(earlier - peaks[g]);
      totals[g] *= decay;
      UNROLL for (int c = 0; c < 8; ++c) sums[g][c] *= decay;
    }
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      unpack(value[i], channels);
      UNROLL for (int g = 0; g < GROUP; ++g) {
        const float weight = exp2f(scores[g][i] - peaks[g]);
        totals[g] += weight;
        UNROLL for (int c = 0; c < 8; ++c) sums[g][c] += weight * channels[c];
      }
    }
  }

  UNROLL for (int g = 0; g < GROUP; ++g) {
    UNROLL for (int gap = LANES; gap < 32; gap *= 2) {
      totals[g] += __shfl_xor_sync(WHOLE_WARP, totals[g], gap);
      UNROLL for (int c = 0; c < 8; ++c) sums[g][c] += __shfl_xor_sync(WHOLE_WARP, sums[g][c], gap);
    }
    Share& own = by_warp[g][threadIdx.x / 32];
    if (threadIdx.x % 32 == 0) own.peak = peaks[g], own.total = totals[g];
    if (threadIdx.x % 32 < LANES) UNROLL for (int c = 0; c < 8; ++c) own.sums[8 * lane + c] = sums[g][c];
  }
  __syncthreads();
#if SPLIT
  asm volatile("barrier.cluster.wait;" ::: "memory");
  for (int i = threadIdx.x; i < GROUP * HEAD; i += THREADS) {
    const Joined joined(by_warp[i / HEAD], WARPS, i % HEAD);
    Share& own = by_block[i / HEAD][split];
    store_in_first_block(own.sums[i % HEAD], joined.sum);
    if (i % HEAD == 0) store_in_first_block(own.peak, joined.peak), store_in_first_block(own.total, joined.total);
  }
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  if (split) return;
  const auto& shares = by_block;
#else
  const auto& shares = by_warp;
#endif
  for (int i = threadIdx.x; i < GROUP * HEAD; i += THREADS) {
    const Joined joined(shares[i / HEAD], SPLIT ? splits : WARPS, i % HEAD);
    out[u64(first_head) * HEAD + i] = to_half(joined.sum / joined.total);
  }
}
