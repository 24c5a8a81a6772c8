"""Names the cause of a scene's failure and the rule that it breaks, with no further runs."""

import numpy as np

from conformance.diagnosis.cause import Causes, Diagnosis
from conformance.diagnosis.causes import bursts, sums, values
from conformance.diagnosis.comparison import Comparison
from conformance.diagnosis.diagnose import compare
from conformance.model.events import Ended
from conformance.model.violation import Arrays, Check, Stream, Violation
from conformance.spec.decoder import HEADER_BYTES, SKIMMED_BYTES, Frame
from conformance.spec.rules import RULES, Rule
from conformance.tools.probe.as_coordinator import AGREEMENT
from conformance.tools.probe.scenes import PLAIN_RULES, Scene
from conformance.tools.probe.sums import LARGEST_SWAMPED, ORDERS

_RULES_OF_CHECKS = {
    Check.ANNOUNCEMENT: "join.rank-little-endian",
    Check.FRAME: "frame.count-little-endian",
    Check.SILENCE: "frame.no-extra-bytes",
    Check.WAITING: "join.no-answer",
    Check.NO_FRAME: "allreduce.star",
    Check.SUCCESS: "allreduce.star",
    Check.ALIVE: "allreduce.star",
    AGREEMENT: "allreduce.star",
}
# `rank_replaced` is left out. Rank 0's values vanish in these sums, so adding them in place of a
# worker's values looks the same as omitting that worker.
_SUM_CAUSES = Causes[Comparison](
    [cause for cause in [*sums.TERMS, *values.VALUES] if cause.test is not sums.rank_replaced]
)


def cause_of(scene: Scene, violation: Violation, length: int | None) -> Diagnosis | None:
    """Return the cause that the violation's evidence shows, if any. `length` is from --length."""
    if violation.check is AGREEMENT:
        return Diagnosis("the workers get different results", None)
    if violation.in_setup:
        return None
    if text := scene.causes.get(violation.check):
        return Diagnosis(text, None)
    if violation.arrays:
        return _cause_of_wrong_sum(violation.arrays)
    if violation.check is Check.NO_CONNECTION:
        return Diagnosis("the worker connects more than once", None)
    # Later scenes need no search for a wrong frame encoding, since the plain run has passed.
    is_of_encoding = scene.rules == PLAIN_RULES or violation.check is Check.ANNOUNCEMENT
    if violation.stream and is_of_encoding:
        return _cause_of_wrong_bytes(violation, violation.stream, length)
    return None


@np.errstate(all="ignore")
def rule_of(scene: Scene, violation: Violation, diagnosis: Diagnosis | None) -> Rule:
    if violation.check is Check.SILENCE and not diagnosis:
        return RULES["frame.no-extra-bytes"]
    if violation.check is AGREEMENT:
        return RULES["allreduce.star"]
    if len(scene.rules) > 1:
        if diagnosis and diagnosis.rule:
            return diagnosis.rule
        if violation.check in _RULES_OF_CHECKS:
            return RULES[_RULES_OF_CHECKS[violation.check]]
        if violation.arrays and not sums.is_misrounded(_comparison(violation.arrays)):
            return RULES["allreduce.star"]
    return RULES[scene.rules[0]]


def _cause_of_wrong_bytes(
    violation: Violation, stream: Stream, length: int | None
) -> Diagnosis | None:
    """Return the wrong encoding or the stray write that explains the bytes received."""
    burst = bursts.Burst(stream.received[:SKIMMED_BYTES], len(stream.received))
    if violation.check is Check.WAITING:
        return bursts.ANSWERED_RANK
    due = Frame(stream.expected).header if stream.expected else length
    if violation.check is Check.ANNOUNCEMENT:
        found = bursts.misencoded_rank(burst, due or 1)
    else:
        found = bursts.misencoded_frame(burst, due)
    if found:
        return found.diagnosis
    has_closed = any(isinstance(event, Ended) for event in violation.events)
    is_alone = burst.size <= 2 * HEADER_BYTES and not stream.expected
    is_farewell = violation.check is Check.SILENCE and has_closed and is_alone
    return bursts.WRITTEN_AT_CLOSE if is_farewell else None


def _comparison(arrays: Arrays) -> Comparison:
    size = len(arrays.addends)
    connect_order, arrival = ORDERS[size]
    return Comparison(arrays, size, arrival=arrival, connect_order=connect_order)


@np.errstate(all="ignore")
def _cause_of_wrong_sum(arrays: Arrays) -> Diagnosis | None:
    comparison = _comparison(arrays)
    if comparison.is_conclusive and _has_lost_large_values(comparison):
        # Beside values this large, probe cannot tell omitting them from clipping them.
        text = f"in {comparison.wrong_part}, the workers' large values are left out or clipped"
        return Diagnosis(text.removeprefix("in the elements, "), RULES["allreduce.star"])
    if comparison.is_conclusive and not sums.is_misrounded(comparison):
        return compare(comparison) or _SUM_CAUSES.only(comparison)
    return compare(comparison) or values.SPECIAL.first(comparison)


def _has_lost_large_values(comparison: Comparison) -> bool:
    """True if every expected element is large and finite, and every element seen is small."""
    expected = np.abs(comparison.numbers(comparison.expected))
    seen = np.abs(comparison.numbers(comparison.seen))
    is_large = (expected > LARGEST_SWAMPED) & np.isfinite(expected)
    return bool(is_large.all() and (seen < LARGEST_SWAMPED).all())
