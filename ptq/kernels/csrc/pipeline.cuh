// Copies into shared memory, the barriers that count them, and the order in which blocks take tiles.

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

INLINE void set_up(u64& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

#if __CUDA_ARCH__ >= 900
#define POLL "mbarrier.try_wait"
#else
#define POLL "mbarrier.test_wait"
#endif

INLINE void wait(u64& barrier, u32 parity) {
  asm volatile("{ .reg .pred done; AGAIN: " POLL ".parity.shared.b64 done, [%0], %1; @!done bra AGAIN; }"
               ::"r"(shared_address(&barrier)), "r"(parity) : "memory");
}

INLINE void arrive(u64& barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// A place in a ring of stages, and the parity of the lap.
struct Turn {
  int stage = 0;
  u32 lap = 0;

  INLINE void next(int stages) {
    if (++stage == stages) stage = 0, lap ^= 1;
  }
};

// Starts a copy by this thread. Unless `valid`, it reads nothing and writes zeros.
template <int BYTES>
INLINE void copy_async(void* to, const void* from, bool valid = true) {
  const u32 address = shared_address(to), size = valid ? BYTES : 0;
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(size) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(address), "l"(from), "r"(size), "n"(BYTES)
                 : "memory");
}

INLINE void arrive_after_copies(u64& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// Where the 16-byte `chunk` of a row lies in a tile 128 bytes wide. The shuffle spreads a column over the banks.
INLINE int swizzled(int row, int chunk) { return 128 * row + 16 * (chunk ^ row % 8); }

struct alignas(64) TensorMap {
  u64 opaque[16];
};

#if HOPPER
INLINE void arrive_expecting(u64& barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes) : "memory");
}

INLINE void copy_bytes(void* to, const void* from, int bytes, u64& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&barrier)) : "memory");
}

// For bytes that nobody reads again. They leave L2 first, and so do not push the activations out.
INLINE void copy_bytes_once(void* to, const void* from, int bytes, u64& barrier) {
  asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
               "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], policy; }"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&barrier)) : "memory");
}

// Arrives swizzled, with zeros for whatever lies outside the matrix.
INLINE void copy_tile(void* to, const TensorMap& map, int column, int row, u64& barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               ::"r"(shared_address(to)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier)) : "memory");
}
#endif

// A tile's place among the tokens (x) and the rows (y). A band of token tiles is walked together, so
// that both operands stay in L2.
template <int BAND>
INLINE int2 locate(u32 tile, u32 token_tiles, u32 row_tiles) {
  const u32 band = tile / (BAND * row_tiles), inside = tile % (BAND * row_tiles);
  const u32 height = min(u32(BAND), token_tiles - band * BAND);
  return {int(band * BAND + inside % height), int(inside / height)};
}
