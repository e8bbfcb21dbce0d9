// Attention of one new token in each sequence, over the cache up to `position`.
//
// A block takes GROUP query heads that share their keys. Within it, a reader is the LANES threads that hold one
// position's channels, and keeps a softmax of its own. The gridDim.y blocks of a group take turns at the positions.
// The last of them to finish adds their shares in a fixed order, so results repeat.

constexpr int LANES = HEAD / 8, READERS = THREADS / LANES, AT_ONCE = 4, TURN = READERS * AT_ONCE;
constexpr float NO_SCORE = -1e30f, LOG2_E = 1.44269504f;

// A softmax over some positions: the sums are of 2^(score - peak), with and without the values.
struct Share {
  float peak, total, sums[HEAD];
};

// Joins the shares, and returns one channel's sum.
INLINE float join(const Share* shares, int count, int channel, float& peak, float& total) {
  float sum = 0.f;
  peak = NO_SCORE, total = 0.f;
  _Pragma("unroll 8") for (int i = 0; i < count; ++i) peak = fmaxf(peak, shares[i].peak);
  _Pragma("unroll 8") for (int i = 0; i < count; ++i) {
    const float weight = exp2f(shares[i].peak - peak);
    total += weight * shares[i].total;
    sum += weight * shares[i].sums[channel];
  }
  return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    attention(const uint4* queries, const uint4* keys, const uint4* values, const u64* position, Share* shares, u32* arrivals,
              u16* out, int heads_per_key, int capacity, float scale) {
  __shared__ Share by_reader[GROUP][READERS];
  const int lane = threadIdx.x % LANES, reader = threadIdx.x / LANES, first_head = GROUP * blockIdx.x;
  const u64 start = u64(first_head / heads_per_key) * capacity * LANES + lane;
  keys += start, values += start;
  UNROLL for (int i = 0; i < AT_ONCE; ++i) {
    const int ahead = min(TURN * int(blockIdx.y) + READERS * i + reader, capacity - 1) * LANES;
    asm volatile("prefetch.global.L2 [%0]; prefetch.global.L2 [%1];" ::"l"(keys + ahead), "l"(values + ahead));
  }
  wait_for_inputs();

  const int last = *position;
  float query[GROUP][8], sums[GROUP][8] = {}, peaks[GROUP], totals[GROUP] = {};
  UNROLL for (int g = 0; g < GROUP; ++g) {
    unpack(queries[u64(first_head + g) * LANES + lane], query[g]);
    peaks[g] = NO_SCORE;
  }
  for (int base = TURN * blockIdx.y; base <= last; base += TURN * gridDim.y) {
    uint4 key[AT_ONCE], value[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      const int place = min(base + READERS * i + reader, last) * LANES;
      key[i] = keys[place], value[i] = values[place];
    }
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
    Share& own = by_reader[g][reader];
    if (lane == 0) own.peak = peaks[g], own.total = totals[g];
    UNROLL for (int c = 0; c < 8; ++c) own.sums[8 * lane + c] = sums[g][c];
  }
  __syncthreads();
  float peak, total;
  out += u64(first_head) * HEAD;
  shares += u64(first_head) * gridDim.y;
  for (int i = threadIdx.x; i < GROUP * HEAD; i += THREADS) {
    const float sum = join(by_reader[i / HEAD], READERS, i % HEAD, peak, total);
    if (gridDim.y == 1) {
      out[i] = to_half(sum / total);
    } else {
      Share& own = shares[i / HEAD * gridDim.y + blockIdx.y];
      if (i % HEAD == 0) own.peak = peak, own.total = total;
      own.sums[i % HEAD] = sum;
    }
  }
  if (gridDim.y == 1) return;

  __syncthreads();
  u32 earlier = 0;  // the count returns to zero by itself, for the next launch
  if (threadIdx.x == 0)
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(earlier) : "l"(arrivals + blockIdx.x), "r"(gridDim.y - 1) : "memory");
  if (!__syncthreads_or(earlier == gridDim.y - 1)) return;
  for (int i = threadIdx.x; i < GROUP * HEAD; i += THREADS) {
    const float sum = join(shares + i / HEAD * gridDim.y, gridDim.y, i % HEAD, peak, total);
    out[i] = to_half(sum / total);
  }
}
