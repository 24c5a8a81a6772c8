"""Makes glibc reuse freed memory, since a page fault costs more than the work on that page."""

import ctypes
import functools

# This is just under the upper limit of M_MMAP_THRESHOLD in mallopt(3).
_LARGEST_REUSED_BLOCK = 2**25 - 2**13
_M_ARENA_MAX = -8


@functools.cache
def keep_freed_memory() -> None:
    """Allocate and free one large block. glibc then keeps smaller freed blocks for reuse."""
    bytes(_LARGEST_REUSED_BLOCK)


def share_freed_memory() -> None:
    """Make all threads share one heap. With a heap each, each would keep what it has freed."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
