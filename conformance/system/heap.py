"""Reusing freed memory, since a page fault costs more than the work on that page."""

import ctypes
import functools

# Just under the limit of M_MMAP_THRESHOLD in mallopt(3).
_LARGEST_REUSED_BLOCK = 2**25 - 2**13
_M_ARENA_MAX = -8


@functools.cache
def keep_freed_memory() -> None:
    """Once glibc has freed a block this large, it reuses smaller ones instead of unmapping them."""
    bytes(_LARGEST_REUSED_BLOCK)


def share_freed_memory() -> None:
    """glibc would give threads heaps of their own, and each would keep what it has freed."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
