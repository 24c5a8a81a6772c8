"""Recognises wrong encodings for `probe` and `decode`, which do not know the right bytes."""

from dataclasses import dataclass

import numpy as np

from conformance.diagnosis.cause import Diagnosis
from conformance.diagnosis.causes.mistakes import COUNTS, RANKS, of_count, of_rank, of_values
from conformance.spec.arrays import MAGNITUDE, Bits, floats, is_subnormal
from conformance.spec.decoder import HEADER_BYTES, Frame
from conformance.spec.oracle import u32
from conformance.spec.rules import RULES

# A frame of this count has half a gigabyte. Most floats and most text, read as a count, are larger.
IMPLAUSIBLE_COUNT = 2**27
SWAPPED_VALUES = of_values("are big-endian")
ANSWERED_RANK = Diagnosis("the coordinator answers a worker's rank", RULES["join.no-answer"])
WRITTEN_AT_CLOSE = Diagnosis("bytes are written at close", RULES["frame.no-extra-bytes"])

# A correct count with some values missing or added looks just like these mistakes. So they are
# named only if the round's length is known.
_VAGUE = ("is one too", "is cut to", "is missing", "is written in 1 byte")
_VALUE_BYTES = {"float64": 8, "float16": 2}
_LONGEST_COUNT = 12
_ORDINARY = (1e-12, 1e12)
_ENOUGH_VALUES = 8


@dataclass(frozen=True)
class Burst:
    """The bytes that one side wrote before it waited for the other side.

    In a correct round, a burst is exactly one frame. `start` holds the first of its `size` bytes.
    """

    start: bytes
    size: int

    @property
    def count(self) -> int:
        return Frame(self.start).header

    def __str__(self) -> str:
        more = " ..." if self.size > 16 else ""
        unit = "byte" if self.size == 1 else "bytes"
        return f"{self.size:,} {unit} ({self.start[:16].hex(' ', -4)}{more})"


@dataclass(frozen=True)
class Misencoding:
    diagnosis: Diagnosis
    # The rank or the number of elements that the writer meant.
    meant: int


def misencoded_frame(burst: Burst, length: int | None = None) -> Misencoding | None:
    """Return the wrong encoding under which the burst is one frame, if exactly one fits.

    `length` is the round's number of elements, if that is known.
    """
    found = []
    shortest = max(1, (burst.size - _LONGEST_COUNT) // 4)
    for meant in range(shortest, min(burst.size // 4 + 1, IMPLAUSIBLE_COUNT)):
        for mistake, encode in COUNTS.items():
            count = encode(meant)
            fits = burst.start.startswith(count) and len(count) + 4 * meant == burst.size
            is_confirmed = meant == length and meant != burst.count
            is_conclusive = is_confirmed or not mistake.startswith(_VAGUE)
            if fits and count != u32(meant) and is_conclusive:
                found.append(Misencoding(of_count(mistake), meant))
    for name, width in _VALUE_BYTES.items():
        if burst.count and burst.size == HEADER_BYTES + width * burst.count:
            found.append(Misencoding(of_values(f"are written as {name}"), burst.count))
    found = [misencoding for misencoding in found if misencoding.meant == length] or found
    return found[0] if len(found) == 1 else None


def swapped_count(burst: Burst, length: int | None, *, leads_to_junk: bool) -> Misencoding | None:
    """Recognise a big-endian count in a frame that may be incomplete.

    The receiver may have refused the frame before all of it was written, so its size proves little.
    The swapped count must therefore equal `length`, or the stream must stop at an implausible count
    (`leads_to_junk`).
    """
    meant = int.from_bytes(burst.start[:HEADER_BYTES], "big")
    fits = HEADER_BYTES < burst.size <= HEADER_BYTES + 4 * meant
    is_plausible = meant != burst.count and meant < 2**24
    is_sure = fits and is_plausible and (leads_to_junk or meant == length)
    return Misencoding(of_count("is big-endian"), meant) if is_sure else None


def misencoded_rank(burst: Burst, rank: int) -> Misencoding | None:
    """Return the longest wrong encoding of `rank` with which a worker's first burst starts."""
    fitting = {}
    for mistake, encode in RANKS.items():
        written = encode(rank)
        size = len(written)
        rest = Burst(burst.start[size:], burst.size - size)
        is_whole = not rest.size or rest.size == HEADER_BYTES + 4 * rest.count
        is_conclusive = is_whole or (size >= HEADER_BYTES and not written.startswith(u32(rank)))
        if written != u32(rank) and burst.start.startswith(written) and is_conclusive:
            fitting[size] = of_rank(mistake)
    return Misencoding(fitting[max(fitting)], rank) if fitting else None


@np.errstate(all="ignore")
def looks_swapped(values: Bits, enough: int = _ENOUGH_VALUES) -> bool:
    """True if the values are implausible, but all become ordinary with their bytes reversed."""

    def ordinary_share(array: Bits) -> float:
        sizes = np.abs(floats(array))
        return float(np.mean((sizes > _ORDINARY[0]) & (sizes < _ORDINARY[1])))

    values = np.unique(values[(values.byteswap() & np.uint32(MAGNITUDE)) > 0])
    if len(values) < 2 or ordinary_share(values.byteswap()) < 1:
        return False
    is_enough = len(values) >= enough and ordinary_share(values) < 0.6
    return is_enough or bool(is_subnormal(values).all())
