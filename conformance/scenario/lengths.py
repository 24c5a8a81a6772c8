"""Random lengths and offsets, which favour the places where buffers and chunks end."""

from itertools import pairwise
from random import Random

from conformance.scenario.steps import frame_bytes

# Ports tend to have chunks and buffers of these sizes, in bytes or in elements.
_ROUND_SIZES = (1000, 1024, 1460, 4096, 10_000, 2**14, 2**15, 2**16, 100_000, 2**17, 2**18, 10**6)
_BUFFER_SIZES = tuple(2**power for power in range(10, 19))


def random_length(random: Random, most: int) -> int:
    kind = random.random()
    if kind < 0.3:
        length = random.choice([0, 0, 1, 2, 3, 4, 5, 8])
    elif kind < 0.6:
        length = random.randrange(2 ** random.randint(4, max(most.bit_length(), 4)))
    else:
        sizes = [size for size in _ROUND_SIZES if size <= 4 * most] or [64]
        whole = random.choice(sizes) * random.choice([1, 1, 2, 3, 4]) // random.choice([1, 4, 4])
        # The frame ends at or next to that size, whether or not its count is included.
        length = whole + random.choice([-2, -1, -1, 0, 0, 0, 1])
    return length if length <= most else random_length(random, most)


def other_length(random: Random, length: int) -> int:
    """Return a different length, which often falls in the same size class of a buffer pool."""
    others = (0, length + 1, length - 1, length - length // 4, length // 2, length + length // 8)
    return random.choice([other for other in others if other != length and other >= 0])


def random_cut(random: Random, length: int) -> int:
    """Return a byte offset inside a frame of `length` elements."""
    size = frame_bytes(length)
    chunks = [chunk + header for chunk in _BUFFER_SIZES for header in (0, 4) if chunk < size]
    in_values = [4, 5, 6, 8, size // 2, size - 4, size - 1, random.randrange(size)]
    cuts = random.choice([[1, 2, 3], in_values, in_values, chunks or in_values])
    return random.choice([cut for cut in cuts if 0 < cut < size] or [2])


def lengths_across_buffers(already: int, largest: int) -> list[int]:
    """Return lengths of frames that put a count at the end of each buffer size up to `largest`.

    The buffer holds `already` bytes in front of the first frame.
    """
    ends = [0, *((size - 1 - already) // 4 for size in _BUFFER_SIZES if size <= largest)]
    return [*(end - start - 1 for start, end in pairwise(ends)), 259]
