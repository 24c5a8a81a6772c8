"""Keeping freed memory, since a page fault costs more than the work on that page."""

import functools

# Just under the limit of M_MMAP_THRESHOLD in mallopt(3).
_LARGEST_REUSED_BLOCK = 2**25 - 2**13


@functools.cache
def keep_freed_memory() -> None:
    """Once glibc has freed a block this large, it reuses smaller ones instead of unmapping them."""
    bytes(_LARGEST_REUSED_BLOCK)
