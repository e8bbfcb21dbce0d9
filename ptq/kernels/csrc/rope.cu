// Rotary embeddings for queries and keys, after an RMS norm of each head if there are gains.
// Keys and values go into the cache, [sequence][head][position][HEAD]. A warp takes one head of one token.
//
// q, k and v are [sequence][token][head][HEAD], with a pitch between tokens. cosines, sines and positions have an entry for each token.

constexpr int WARPS = 4, PAIRS = (HEAD / 2 + 31) / 32;  // a lane's pairs of channels, half a head apart

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    rope(const u16* q, const u16* k, const u16* v, const u16* q_gain, const u16* k_gain, const u16* cosines, const u16* sines,
         const u64* positions, u16* queries, u16* keys, u16* values, int q_pitch, int k_pitch, int v_pitch,
         int tokens, int heads, int kv_heads, int capacity, float epsilon) {
  wait_for_inputs();
  const int lane = threadIdx.x % 32, index = WARPS * blockIdx.y + threadIdx.x / 32;
  if (index >= heads + 2 * kv_heads) return;
  const bool is_query = index < heads, is_value = index >= heads + kv_heads;
  const int head = is_query ? index : (index - heads) % kv_heads, token = blockIdx.x % tokens;
  const u16* from = (is_query ? q : is_value ? v : k) + u64(blockIdx.x) * (is_query ? q_pitch : is_value ? v_pitch : k_pitch) + head * HEAD;
  const u16* gain = is_query ? q_gain : is_value ? nullptr : k_gain;
  const u64 slot = (u64(blockIdx.x / tokens) * kv_heads + head) * capacity + positions[token];
  u16* to = is_query ? queries + (u64(blockIdx.x) * heads + head) * HEAD : (is_value ? values : keys) + slot * HEAD;

  float x[PAIRS][2], cosine[PAIRS][2], sine[PAIRS][2], gains[PAIRS][2], squares = 0.f;
  UNROLL for (int p = 0; p < PAIRS; ++p) UNROLL for (int side = 0; side < 2; ++side) {
    const int channel = min(32 * p + lane, HEAD / 2 - 1) + side * HEAD / 2;
    x[p][side] = to_float(from[channel]);
    cosine[p][side] = is_value ? 1.f : to_float(cosines[token * HEAD + channel]);
    sine[p][side] = is_value ? 0.f : to_float(sines[token * HEAD + channel]);
    gains[p][side] = gain ? to_float(gain[channel]) : 1.f;
    if (32 * p + lane < HEAD / 2) squares += x[p][side] * x[p][side];
  }
  const float factor = gain ? rsqrtf(sum_over_lanes(squares) / HEAD + epsilon) : 1.f;
  UNROLL for (int p = 0; p < PAIRS; ++p) {
    const int channel = 32 * p + lane;
    if (channel >= HEAD / 2) break;
    const float first = x[p][0] * factor * gains[p][0], second = x[p][1] * factor * gains[p][1];
    to[channel] = to_half(first * cosine[p][0] - second * sine[p][0]);
    to[channel + HEAD / 2] = to_half(second * cosine[p][1] + first * sine[p][1]);
  }
}
