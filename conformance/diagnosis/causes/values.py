"""Wrong elements that are a known function of the right ones, or of other arrays in the case."""

from itertools import permutations

import numpy as np

from conformance.diagnosis.cause import Causes
from conformance.diagnosis.comparison import Comparison
from conformance.spec.arrays import (
    INFINITY,
    LARGEST,
    MAGNITUDE,
    QUIET,
    SIGN,
    Bits,
    bits,
    floats,
    is_nan,
    is_subnormal,
    same,
)

# For arrays of another length; for special values alone; for ordinary values.
LENGTHS = Causes[Comparison]()
SPECIAL = Causes[Comparison]()
VALUES = Causes[Comparison]()


def _magnitudes(values: Bits) -> Bits:
    return values & np.uint32(MAGNITUDE)


def _wrong_pairs(c: Comparison) -> tuple[Bits, Bits]:
    return c.expected[c.wrong], c.seen[c.wrong]


@VALUES.add("a frame is skipped", "stream.coalesced")
@LENGTHS.add("a frame is skipped", "stream.coalesced")
def frame_skipped(c: Comparison) -> object:
    return len(c.seen) and any(same(values, c.seen) for values in c.later)


@LENGTHS.add("the array has extra elements after the frame's")
def extra_elements(c: Comparison) -> object:
    return len(c.seen) > len(c.expected) > 0 and not c.wrong.size


@LENGTHS.add("the count is cut to {bits} bits", "frame.count-little-endian")
def count_read_short(c: Comparison) -> object:
    widths = [width for width in (8, 16) if len(c.expected) % 2**width == len(c.seen) > 0]
    return widths and not c.wrong.size and {"bits": widths[0]}


@LENGTHS.add("the array lacks the frame's last elements")
def cut_short(c: Comparison) -> object:
    return 0 < len(c.seen) < len(c.expected) and not c.wrong.size


@SPECIAL.add("the sign of zero is lost")
def zero_sign(c: Comparison) -> object:
    expected, seen = _wrong_pairs(c)
    return not (_magnitudes(expected).any() or _magnitudes(seen).any())


@SPECIAL.add("subnormals are flushed to zero")
def flushed(c: Comparison) -> object:
    expected, seen = _wrong_pairs(c)
    return is_subnormal(expected).all() and not _magnitudes(seen).any()


@SPECIAL.add("signalling NaNs are quietened", "frame.signalling-nan")
def quietened(c: Comparison) -> object:
    expected, seen = _wrong_pairs(c)
    return is_nan(expected).all() and np.array_equal(expected | np.uint32(QUIET), seen)


@SPECIAL.add("NaNs lose their sign or payload")
def canonical_nans(c: Comparison) -> object:
    return all(is_nan(values).all() for values in _wrong_pairs(c))


@SPECIAL.add("infinities or NaNs are replaced by finite values")
def sanitised(c: Comparison) -> object:
    expected, seen = map(_magnitudes, _wrong_pairs(c))
    return (expected >= INFINITY).all() and np.isin(seen, (0, LARGEST)).all()


@VALUES.add("the values are big-endian", "frame.values-little-endian")
def big_endian(c: Comparison) -> object:
    return c.matches(c.expected.byteswap())


@VALUES.add("the bytes of each value are in another order", "frame.values-little-endian")
def bytes_shuffled(c: Comparison) -> object:
    expected, seen = (
        values[c.sample].view(np.uint8).reshape(-1, 4) for values in (c.expected, c.seen)
    )
    orders = list(permutations(range(4)))[1:-1]
    return c.distinct > 1 and any(np.array_equal(expected[:, order], seen) for order in orders)


@VALUES.add("the values lose precision", "frame.values-little-endian")
def imprecise(c: Comparison) -> object:
    expected, seen = c.numbers(c.expected), c.numbers(c.seen)
    is_close = (np.abs(seen - expected) <= 2**-7 * np.abs(expected)).all()
    is_rounded = not (c.seen[c.sample] & 0xFF).any()
    is_decimal = all(len(f"{abs(value)!s}".strip("0.")) <= 8 for value in floats(c.seen[c.sample]))
    return c.distinct > 2 and is_close and (is_rounded or is_decimal)


@VALUES.add("the values lose or change their sign")
def sign_changed(c: Comparison) -> object:
    return c.matches(c.expected ^ np.uint32(SIGN))


@VALUES.add("divided by {divisor}", "allreduce.star")
def divided(c: Comparison) -> object:
    ratios = c.numbers(c.expected) / c.numbers(c.seen)
    divisor = np.round(ratios[0])
    if not (1 < divisor < np.inf and np.allclose(ratios, divisor, rtol=1e-4)):
        return False
    names = {c.size - 1: "the number of workers", c.size: "the world size"}
    return {"divisor": names.get(divisor, f"{divisor:g}")}


@VALUES.add("large values are clipped")
def clipped(c: Comparison) -> object:
    expected, seen = c.numbers(c.expected), c.numbers(c.seen)
    is_smaller = ((seen / expected > 0) & (seen / expected < 1)).all()
    return c.distinct > 2 and is_smaller and len(set(np.abs(seen))) == 1


@VALUES.add("{which} are replaced by zeros")
def zeroed(c: Comparison) -> object:
    return not _magnitudes(c.seen[c.sample]).any() and {"which": c.which}


@VALUES.add("the elements are in reverse order", "frame.values-little-endian")
def reversed_order(c: Comparison) -> object:
    return c.distinct > 2 and same(c.expected[::-1], c.seen)


@VALUES.add("{which} are copied from the wrong offset")
def misplaced(c: Comparison) -> object:
    """An offset in bytes for one in elements, or a chunk that is repeated or left out."""
    if reversed_order(c) or len(np.unique(c.expected[:512])) < len(c.expected[:512]) * 0.9:
        return False
    start = int(c.wrong[0]) + 1 if len(c.wrong) > 3 else int(c.wrong[0])
    words = c.seen[start : start + min(2, len(c.wrong))].astype("<u4").tobytes()
    found = c.expected.astype("<u4").tobytes().find(words)
    is_elsewhere = found not in (-1, 4 * start) or np.isin(c.seen[c.sample], c.expected).all()
    return is_elsewhere and any(words) and {"which": c.which}


@VALUES.add("{which} are left over from an earlier call")
def stale(c: Comparison) -> object:
    is_own = c.arrays.own is not None and c.matches(c.arrays.own)
    return not is_own and any(map(c.matches, c.earlier)) and {"which": c.which}


@VALUES.add("{which} of the sum are not stored in the caller's array")
def not_stored(c: Comparison) -> object:
    return c.arrays.own is not None and c.matches(c.arrays.own) and {"which": c.which}


@VALUES.add("the sum is added to the caller's array instead of replacing it", "allreduce.star")
def added_to_own(c: Comparison) -> object:
    return c.arrays.own is not None and c.matches(bits(floats(c.arrays.own) + floats(c.expected)))
