// Tokens are sorted by expert, and `ends` says where each one's end. They are taken in tiles of TOKENS.

// The expert, first token and end of the token tile `slot`; no tokens if it is left over. For a whole warp.
INLINE int3 route(const int* ends, int experts, int slot) {
  const int lane = threadIdx.x % 32;
  for (int base = 0; base < experts; base += 32) {
    const int end = ends[min(base + lane, experts - 1)], first = base + lane ? ends[min(base + lane, experts) - 1] : 0;
    const int count = (end - first + TOKENS - 1) / TOKENS;
    int passed = count;
    UNROLL for (int gap = 1; gap < 32; gap *= 2) passed += __shfl_up_sync(WHOLE_WARP, passed, gap) * (lane >= gap);
    if (const int owner = __ffs(__ballot_sync(WHOLE_WARP, slot < passed)) - 1; owner >= 0)
      return {base + owner, __shfl_sync(WHOLE_WARP, first + TOKENS * (slot - passed + count), owner), __shfl_sync(WHOLE_WARP, end, owner)};
    slot -= __shfl_sync(WHOLE_WARP, passed, 31);
  }
  return {};
}
