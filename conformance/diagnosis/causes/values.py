"""Causes of a wrong array, found by comparing it with the right array and the case's others."""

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

# LENGTHS explain an array of the wrong length. SPECIAL explain errors that affect only zeros,
# subnormals, infinities or NaNs. VALUES explain errors in ordinary values.
LENGTHS = Causes[Comparison]()
SPECIAL = Causes[Comparison]()
VALUES = Causes[Comparison]()


def _magnitudes(values: Bits) -> Bits:
    return values & np.uint32(MAGNITUDE)


def _wrong_pairs(comparison: Comparison) -> tuple[Bits, Bits]:
    return comparison.expected[comparison.wrong], comparison.seen[comparison.wrong]


@VALUES.add("a frame is skipped", "stream.coalesced")
@LENGTHS.add("a frame is skipped", "stream.coalesced")
def frame_skipped(comparison: Comparison) -> object:
    return len(comparison.seen) and any(
        same(values, comparison.seen) for values in comparison.later
    )


@LENGTHS.add("the array has extra elements after the frame's")
def extra_elements(comparison: Comparison) -> object:
    return len(comparison.seen) > len(comparison.expected) > 0 and not comparison.wrong.size


@LENGTHS.add("the count is cut to {bits} bits", "frame.count-little-endian")
def count_read_short(comparison: Comparison) -> object:
    widths = [
        width
        for width in (8, 16)
        if len(comparison.expected) % 2**width == len(comparison.seen) > 0
    ]
    return widths and not comparison.wrong.size and {"bits": widths[0]}


@LENGTHS.add("the array lacks the frame's last elements")
def cut_short(comparison: Comparison) -> object:
    return 0 < len(comparison.seen) < len(comparison.expected) and not comparison.wrong.size


@SPECIAL.add("the sign of zero is lost")
def zero_sign(comparison: Comparison) -> object:
    expected, seen = _wrong_pairs(comparison)
    return not (_magnitudes(expected).any() or _magnitudes(seen).any())


@SPECIAL.add("subnormals are flushed to zero")
def flushed(comparison: Comparison) -> object:
    expected, seen = _wrong_pairs(comparison)
    return is_subnormal(expected).all() and not _magnitudes(seen).any()


@SPECIAL.add("signalling NaNs are quietened", "frame.signalling-nan")
def quietened(comparison: Comparison) -> object:
    expected, seen = _wrong_pairs(comparison)
    return is_nan(expected).all() and np.array_equal(expected | np.uint32(QUIET), seen)


@SPECIAL.add("NaNs lose their sign or payload")
def canonical_nans(comparison: Comparison) -> object:
    return all(is_nan(values).all() for values in _wrong_pairs(comparison))


@SPECIAL.add("infinities or NaNs are replaced by finite values")
def sanitised(comparison: Comparison) -> object:
    expected, seen = map(_magnitudes, _wrong_pairs(comparison))
    return (expected >= INFINITY).all() and np.isin(seen, (0, LARGEST)).all()


@VALUES.add("the values are big-endian", "frame.values-little-endian")
def big_endian(comparison: Comparison) -> object:
    return comparison.matches(comparison.expected.byteswap())


@VALUES.add("the bytes of each value are in another order", "frame.values-little-endian")
def bytes_shuffled(comparison: Comparison) -> object:
    expected, seen = (
        values[comparison.sample].view(np.uint8).reshape(-1, 4)
        for values in (comparison.expected, comparison.seen)
    )
    orders = list(permutations(range(4)))[1:-1]
    return comparison.distinct > 1 and any(
        np.array_equal(expected[:, order], seen) for order in orders
    )


@VALUES.add("the values lose precision", "frame.values-little-endian")
def imprecise(comparison: Comparison) -> object:
    expected, seen = comparison.numbers(comparison.expected), comparison.numbers(comparison.seen)
    is_close = (np.abs(seen - expected) <= 2**-7 * np.abs(expected)).all()
    is_rounded = not (comparison.seen[comparison.sample] & 0xFF).any()
    is_decimal = all(
        len(f"{abs(value)!s}".strip("0.")) <= 8
        for value in floats(comparison.seen[comparison.sample])
    )
    return comparison.distinct > 2 and is_close and (is_rounded or is_decimal)


@VALUES.add("the values lose or change their sign")
def sign_changed(comparison: Comparison) -> object:
    return comparison.matches(comparison.expected ^ np.uint32(SIGN))


@VALUES.add("divided by {divisor}", "allreduce.star")
def divided(comparison: Comparison) -> object:
    ratios = comparison.numbers(comparison.expected) / comparison.numbers(comparison.seen)
    divisor = np.round(ratios[0])
    if not (1 < divisor < np.inf and np.allclose(ratios, divisor, rtol=1e-4)):
        return False
    names = {comparison.size - 1: "the number of workers", comparison.size: "the world size"}
    return {"divisor": names.get(divisor, f"{divisor:g}")}


@VALUES.add("large values are clipped")
def clipped(comparison: Comparison) -> object:
    expected, seen = comparison.numbers(comparison.expected), comparison.numbers(comparison.seen)
    is_smaller = ((seen / expected > 0) & (seen / expected < 1)).all()
    return comparison.distinct > 2 and is_smaller and len(set(np.abs(seen))) == 1


@VALUES.add("{which} are replaced by zeros")
def zeroed(comparison: Comparison) -> object:
    return not _magnitudes(comparison.seen[comparison.sample]).any() and {
        "which": comparison.wrong_part
    }


@VALUES.add("the elements are in reverse order", "frame.values-little-endian")
def reversed_order(comparison: Comparison) -> object:
    return comparison.distinct > 2 and same(comparison.expected[::-1], comparison.seen)


@VALUES.add("{which} are copied from the wrong offset")
def misplaced(comparison: Comparison) -> object:
    """True if the wrong elements occur elsewhere in the right array.

    That happens if a port confuses byte and element offsets, or repeats or skips a chunk.
    """
    if (
        reversed_order(comparison)
        or len(np.unique(comparison.expected[:512])) < len(comparison.expected[:512]) * 0.9
    ):
        return False
    start = int(comparison.wrong[0]) + 1 if len(comparison.wrong) > 3 else int(comparison.wrong[0])
    words = comparison.seen[start : start + min(2, len(comparison.wrong))].astype("<u4").tobytes()
    found = comparison.expected.astype("<u4").tobytes().find(words)
    is_elsewhere = (
        found not in (-1, 4 * start)
        or np.isin(comparison.seen[comparison.sample], comparison.expected).all()
    )
    return is_elsewhere and any(words) and {"which": comparison.wrong_part}


@VALUES.add("{which} are left over from an earlier call")
def stale(comparison: Comparison) -> object:
    is_own = comparison.arrays.own is not None and comparison.matches(comparison.arrays.own)
    return (
        not is_own
        and any(map(comparison.matches, comparison.earlier))
        and {"which": comparison.wrong_part}
    )


@VALUES.add("{which} of the sum are not stored in the caller's array")
def not_stored(comparison: Comparison) -> object:
    return (
        comparison.arrays.own is not None
        and comparison.matches(comparison.arrays.own)
        and {"which": comparison.wrong_part}
    )


@VALUES.add("the sum is added to the caller's array instead of replacing it", "allreduce.star")
def added_to_own(comparison: Comparison) -> object:
    own = comparison.arrays.own
    return own is not None and comparison.matches(bits(floats(own) + floats(comparison.expected)))
