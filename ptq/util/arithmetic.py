"""Integer arithmetic for sizes and shapes."""

MIB = 2**20
GIB = 2**30


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def padding_to(size: int, multiple: int) -> int:
    """What must be added to `size` to reach a multiple of `multiple`."""
    return -size % multiple


def odd_stride(size: int, wanted: int) -> int:
    """A step that takes about `wanted` of `size` items. It is odd, so that it cuts across attention heads."""
    return max(1, size // wanted) | 1
