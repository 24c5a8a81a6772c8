"""The cause of a scene's failure, from its evidence alone, and the rule that it breaks."""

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
# With rank 0's values lost in the others, to add them in another's place is to leave it out.
_OF_TERMS = Causes[Comparison](
    [it for it in [*sums.TERMS, *values.VALUES] if it.test is not sums.rank_replaced]
)


def cause_of(scene: Scene, violation: Violation, length: int | None) -> Diagnosis | None:
    """`length` is what --length gave."""
    if violation.check is AGREEMENT:
        return Diagnosis("the workers get different results", None)
    if violation.in_setup:
        return None
    if text := scene.causes.get(violation.check):
        return Diagnosis(text, None)
    if violation.arrays:
        return _of_sum(violation.arrays)
    if violation.check is Check.NO_CONNECTION:
        return Diagnosis("the worker connects more than once", None)
    # Once a plain run has passed, the encoding is known to be right.
    is_of_encoding = scene.rules == PLAIN_RULES or violation.check is Check.ANNOUNCEMENT
    if violation.stream and is_of_encoding:
        return _of_bytes(violation, violation.stream, length)
    return None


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
        if violation.arrays and not _is_misrounded(violation.arrays):
            return RULES["allreduce.star"]
    return RULES[scene.rules[0]]


def _of_bytes(violation: Violation, stream: Stream, length: int | None) -> Diagnosis | None:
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
def _is_misrounded(arrays: Arrays) -> bool:
    return sums.is_misrounded(_comparison(arrays))


@np.errstate(all="ignore")
def _of_sum(arrays: Arrays) -> Diagnosis | None:
    c = _comparison(arrays)
    if c.is_telling and _is_all_large(c) and (np.abs(c.numbers(c.seen)) < LARGEST_SWAMPED).all():
        # Beside such values, nothing at all and a little look the same.
        text = f"in {c.which}, the workers' large values are left out or clipped"
        return Diagnosis(text.removeprefix("in the elements, "), RULES["allreduce.star"])
    is_of_terms = c.is_telling and not sums.is_misrounded(c)
    return compare(c) or (_OF_TERMS.only(c) if is_of_terms else values.SPECIAL.first(c))


def _is_all_large(c: Comparison) -> bool:
    sizes = np.abs(c.numbers(c.expected))
    return bool(((sizes > LARGEST_SWAMPED) & np.isfinite(sizes)).all())
