"""Diagnoses from values that should have passed through unchanged."""

import numpy as np

from conformance.diagnosis.wire import only
from conformance.spec.arrays import (
    INFINITY,
    MAGNITUDE,
    QUIET,
    SIGN,
    Bits,
    bits,
    differences,
    floats,
    is_nan,
    is_subnormal,
    same,
)

FLUSHED = "subnormals are flushed to zero"
ZERO_SIGN = "the sign of zero is lost"
QUIETENED = "signalling NaNs are quietened"
CANONICALISED = "NaNs lose their sign or payload"
SANITISED = "infinities or NaNs are replaced by finite values"
OF_SPECIAL_VALUES = (FLUSHED, ZERO_SIGN, QUIETENED, CANONICALISED, SANITISED)
SHORT_READ = "a short read is taken as complete"
LOST_BYTES = "bytes read beyond the end of a rank or frame are lost"
EMPTY_IS_NO_FRAME = "an empty array is not treated as a frame"
IMPRECISE = "the values lose precision"
DIVIDED = "divided by the world size"
# With fewer distinct wrong elements than this, too many mistakes give the same array.
LEAST_EVIDENCE = 3
_SHORTEST_SHORT_READ = 256
SAMPLE = 512


def evidence_in(*arrays: Bits) -> int:
    """How many distinct elements these arrays begin with. A repeat tells nothing new."""
    return len(set(zip(*(values[:SAMPLE].tolist() for values in arrays), strict=True)))


def diagnose_values(expected: Bits, seen: Bits) -> str | None:
    if len(seen) != len(expected):
        return _diagnose_length(expected, seen)
    wrong = differences(expected, seen, any_nan=False)
    return diagnose_special(expected[wrong], seen[wrong]) or _diagnose_layout(expected, seen)


def diagnose_received(sent: Bits, seen: Bits) -> str | None:
    if len(seen) == len(sent) and (wrong := differences(sent, seen, any_nan=False)).size:
        # The first wrong element may be the one that was cut in two.
        rest = seen[wrong[0] + 1 :]
        if wrong[0] >= _SHORTEST_SHORT_READ and len(rest) >= LEAST_EVIDENCE and not rest.any():
            return SHORT_READ
    return diagnose_values(sent, seen)


def diagnose_result(own: Bits, total: Bits, seen: Bits) -> str | None:
    """Why the caller's array is wrong, when the right sum was on the wire."""
    if len(seen) != len(total):
        return _diagnose_length(total, seen)
    wrong = differences(total, seen, any_nan=True)
    if special := diagnose_special(total[wrong], seen[wrong]):
        return special
    if evidence_in(own[wrong], total[wrong]) < LEAST_EVIDENCE:
        return None
    if same(own, seen):
        return "the sum is not stored in the caller's array"
    with np.errstate(all="ignore"):
        if same(bits(floats(own) + floats(total)), seen):
            return "the sum is added to the caller's array instead of replacing it"
        ratios = floats(total) / floats(seen)
        divisor = np.round(ratios[0])
        if divisor > 1 and np.allclose(ratios, divisor, rtol=1e-6):
            return DIVIDED
    return _diagnose_layout(total, seen)


def diagnose_special(expected: Bits, seen: Bits) -> str | None:
    """From the wrong elements alone, when all are special values that met one fate."""
    if not expected.size:
        return None
    magnitude, seen_magnitude = expected & np.uint32(MAGNITUDE), seen & np.uint32(MAGNITUDE)
    if np.all((expected == SIGN) & (seen == 0)):
        return ZERO_SIGN
    if np.all(is_subnormal(expected) & (seen_magnitude == 0)):
        return FLUSHED
    if np.all(is_nan(expected) & is_nan(seen)):
        quieted = np.array_equal(expected | np.uint32(QUIET), seen)
        return QUIETENED if quieted else CANONICALISED
    replaced = (seen_magnitude == 0) | (seen_magnitude == INFINITY - 1)
    if evidence_in(expected) >= LEAST_EVIDENCE and np.all((magnitude >= INFINITY) & replaced):
        return SANITISED
    return None


def _diagnose_length(expected: Bits, seen: Bits) -> str | None:
    if len(seen) > len(expected) > 0 and same(expected, seen[: len(expected)]):
        return "the array has extra elements after the frame's"
    return None


def _diagnose_layout(expected: Bits, seen: Bits) -> str | None:
    if evidence_in(expected[differences(expected, seen, any_nan=True)]) < LEAST_EVIDENCE:
        return None
    with np.errstate(all="ignore"):
        half_precision = bits(floats(expected).astype(np.float16))
    candidates = {
        "the values are big-endian": expected.byteswap(),
        "the elements are in reverse order": expected[::-1],
        IMPRECISE: half_precision,
    }
    causes = [cause for cause, candidate in candidates.items() if same(candidate, seen)]
    low_bits_lost = not np.any(seen & np.uint32(0xFF))
    if low_bits_lost and np.all(np.abs(expected.astype(np.int64) - seen) <= 0xFFFF):
        causes.append(IMPRECISE)
    return only(causes)
