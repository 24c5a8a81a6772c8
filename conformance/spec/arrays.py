"""Makes, compares and formats float32 arrays.

An array is held as `Bits`, its uint32 bit patterns, so that no conversion can alter a NaN or the
sign of a zero. A `Word` is an array as the adapter protocol writes it: eight hex digits for each
element, or `-` if there are none.
"""

import binascii
import functools
from mmap import mmap

import numpy as np
from numpy.typing import ArrayLike, NDArray

Bits = NDArray[np.uint32]
Word = bytes | memoryview

SHOWN = 4
_STOCK_LENGTH = 2**18
# A long array is converted in pieces of this length, which stay in the cache and reuse memory.
_PIECE = 2**13
# This table holds the four hex digits of every pair of bytes.
_DIGITS = np.frombuffer(binascii.hexlify(np.arange(2**16, dtype=np.uint16).data), np.uint32)

SIGN = 0x80000000
MAGNITUDE = 0x7FFFFFFF
INFINITY = 0x7F800000
QUIET = 0x00400000
SMALLEST_NORMAL = 0x00800000
LARGEST = 0x7F7FFFFF


def bits(values: ArrayLike) -> Bits:
    """Round numbers to float32, and return their bit patterns."""
    return np.asarray(values, dtype=np.float32).view(np.uint32)


def patterns(words: ArrayLike) -> Bits:
    """Return integers as `Bits`, taking each integer as a bit pattern."""
    return np.asarray(words, dtype=np.uint32)


def floats(values: Bits) -> NDArray[np.float32]:
    return values.view(np.float32)


def noise(length: int, seed: int) -> Bits:
    """Return random finite values with full mantissas, which expose a wrong byte or rounding."""
    # A bit generator's raw stream is the same in every numpy version; its distributions are not.
    values: Bits = np.random.PCG64(seed).random_raw(length // 2 + 1).view(np.uint32)[:length]
    values &= np.uint32(0x83FFFFFF)
    values |= np.uint32(0x40000000)
    return values


def quick_noise(length: int, seed: int) -> Bits:
    """Return values like those of `noise`, without the cost of seeding a generator.

    The seed picks a slice of one cached array, and the bits to flip in that slice.
    """
    if length > _STOCK_LENGTH // 2:
        return noise(length, seed)
    mask = seed * 0x9E3779B1
    start = mask % (_STOCK_LENGTH // 2)
    return _stock()[start : start + length] ^ np.uint32(mask >> 5 & 0x807FFFFF)


@functools.cache
def _stock() -> Bits:
    return noise(_STOCK_LENGTH, 0)


def is_nan(values: Bits) -> NDArray[np.bool_]:
    return (values & np.uint32(MAGNITUDE)) > INFINITY


def is_subnormal(values: Bits) -> NDArray[np.bool_]:
    magnitude = values & np.uint32(MAGNITUDE)
    return (magnitude > 0) & (magnitude < SMALLEST_NORMAL)


def differences(expected: Bits, seen: Bits, *, any_nan: bool) -> NDArray[np.intp]:
    """Return the indices at which two arrays of one length differ.

    With `any_nan`, every NaN equals every other NaN.
    """
    where: NDArray[np.intp] = (expected != seen).nonzero()[0]
    if any_nan and where.size:
        return where[~(is_nan(expected[where]) & is_nan(seen[where]))]
    return where


def same(expected: Bits, seen: Bits, *, any_nan: bool = True) -> bool:
    return len(expected) == len(seen) and not differences(expected, seen, any_nan=any_nan).size


def words_of(line: bytes | mmap, end: int | None = None) -> list[memoryview]:
    """Split `line[:end]` at spaces without copying it, since `split` is slow on a long line."""
    words, view, start = [], memoryview(line)[:end], 0
    while (space := line.find(b" ", start, len(view))) >= 0:
        words.append(view[start:space])
        start = space + 1
    return [*words, view[start:]]


def to_word(values: Bits) -> Word:
    """Encode an array as the adapter protocol writes it."""
    if len(values) <= _PIECE:
        return binascii.hexlify(values.astype(">u4").data) or b"-"
    # Looking up four digits at once is twice as quick as `hexlify`.
    digits = np.empty(2 * len(values), np.uint32)
    for start in range(0, len(values), _PIECE):
        halves = values[start : start + _PIECE].astype(">u4").view(np.uint16)
        _DIGITS.take(halves, out=digits[2 * start : 2 * (start + _PIECE)], mode="clip")
    return digits.data.cast("B")


def from_word(word: Word) -> Bits:
    """Decode an array of the adapter protocol. Raise ValueError if the word is malformed."""
    if word == b"-":
        return patterns([])
    if not word or len(word) % 8:
        raise ValueError(f"{len(word)} digits were given, but each element needs exactly eight")
    values = np.empty(len(word) // 8, np.uint32)
    for start in range(0, len(values), _PIECE):
        digits = word[8 * start : 8 * (start + _PIECE)]
        values[start : start + _PIECE] = np.frombuffer(binascii.unhexlify(digits), ">u4")
    return values


def show_element(values: Bits, index: int) -> str:
    return f"{floats(values)[index]!s} ({values[index]:08x})"


def show(values: Bits, length: int | None = None) -> str:
    """Format an array's first values. Pass the full `length` if `values` is only its start."""
    shown, length = ", ".join(map(str, floats(values[:SHOWN]))), length or len(values)
    return f"[{shown}]" if length <= SHOWN else f"[{shown}, ... {length} in all]"


def spell(values: Bits) -> str:
    """Format every element's bit pattern in hex."""
    return "[" + " ".join(f"{word:08x}" for word in values) + "]"
