"""float32 arrays, held as bit patterns so that nothing on the way can alter a NaN or a zero."""

import binascii
import functools
from mmap import mmap

import numpy as np
from numpy.typing import ArrayLike, NDArray

Bits = NDArray[np.uint32]
Word = bytes | memoryview

SHOWN = 4
_STOCK_LENGTH = 2**18
# A long array is converted in pieces that stay in the cache, and need no new memory.
_PIECE = 2**13
_DIGITS = np.frombuffer(binascii.hexlify(np.arange(2**16, dtype=np.uint16).data), np.uint32)

SIGN = 0x80000000
MAGNITUDE = 0x7FFFFFFF
INFINITY = 0x7F800000
QUIET = 0x00400000
SMALLEST_NORMAL = 0x00800000
LARGEST = 0x7F7FFFFF


def bits(values: ArrayLike) -> Bits:
    """The bit patterns of these numbers as float32."""
    return np.asarray(values, dtype=np.float32).view(np.uint32)


def patterns(words: ArrayLike) -> Bits:
    return np.asarray(words, dtype=np.uint32)


def floats(values: Bits) -> NDArray[np.float32]:
    return values.view(np.float32)


def noise(length: int, seed: int) -> Bits:
    """Ordinary values with full mantissas: a misplaced byte or another rounding shows."""
    # A bit generator's raw stream is the same in every numpy version; its distributions are not.
    values: Bits = np.random.PCG64(seed).random_raw(length // 2 + 1).view(np.uint32)[:length]
    values &= np.uint32(0x83FFFFFF)
    values |= np.uint32(0x40000000)
    return values


def quick_noise(length: int, seed: int) -> Bits:
    """As `noise`, but cut from one stock and masked, since seeding a generator is slow."""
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
    """The indices at which two arrays of one length differ."""
    where: NDArray[np.intp] = (expected != seen).nonzero()[0]
    if any_nan and where.size:
        return where[~(is_nan(expected[where]) & is_nan(seen[where]))]
    return where


def same(expected: Bits, seen: Bits, *, any_nan: bool = True) -> bool:
    return len(expected) == len(seen) and not differences(expected, seen, any_nan=any_nan).size


def words_of(line: bytes | mmap, end: int | None = None) -> list[memoryview]:
    """As `line[:end].split(b" ")`, which is slow on a long array, and copies it."""
    words, view, start = [], memoryview(line)[:end], 0
    while (space := line.find(b" ", start, len(view))) >= 0:
        words.append(view[start:space])
        start = space + 1
    return [*words, view[start:]]


def to_word(values: Bits) -> Word:
    """The adapter protocol's spelling of an array."""
    if len(values) <= _PIECE:
        return binascii.hexlify(values.astype(">u4").data) or b"-"
    # Looking up four digits at once is twice as quick as `hexlify`.
    digits = np.empty(2 * len(values), np.uint32)
    for at in range(0, len(values), _PIECE):
        halves = values[at : at + _PIECE].astype(">u4").view(np.uint16)
        _DIGITS.take(halves, out=digits[2 * at : 2 * (at + _PIECE)], mode="clip")
    return digits.data.cast("B")


def from_word(word: Word) -> Bits:
    """The array that a word spells; ValueError if it spells none."""
    if word == b"-":
        return patterns([])
    if not word or len(word) % 8:
        raise ValueError(f"{len(word)} digits are not eight for each element")
    values = np.empty(len(word) // 8, np.uint32)
    for at in range(0, len(values), _PIECE):
        digits = word[8 * at : 8 * (at + _PIECE)]
        values[at : at + _PIECE] = np.frombuffer(binascii.unhexlify(digits), ">u4")
    return values


def show_element(values: Bits, index: int) -> str:
    return f"{floats(values)[index]!s} ({values[index]:08x})"


def show(values: Bits, length: int | None = None) -> str:
    """The start of an array; `length` is given if `values` is only its start."""
    shown, length = ", ".join(map(str, floats(values[:SHOWN]))), length or len(values)
    return f"[{shown}]" if length <= SHOWN else f"[{shown}, ... {length} in all]"


def spell(values: Bits) -> str:
    return "[" + " ".join(f"{word:08x}" for word in values) + "]"
