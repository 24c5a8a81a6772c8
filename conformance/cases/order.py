"""Orders the cases, so that each runs after the cases that test its set-up steps."""

import functools

from conformance.model.case import Case
from conformance.spec.rules import RULES

# The first glob that matches a case gives its place in the run. Unmatched cases follow, in the
# order of the rules.
_STAGES = (
    # Among the holds, those in which no call waits come first.
    "time.old-connection",
    "time.idle",
    "time.long-wait",
    # One join, and one short frame.
    "join.rank-little-endian/coordinator/*",
    "join.rank-little-endian/worker/beyond-range-*",
    "frame.count-little-endian/*-3",
    "frame.values-little-endian",
    "join.no-answer",
    "join.rank-little-endian",
    "frame.any-length/*/1-to-70",
    "frame.empty",
    "frame.count-little-endian/*-129",
    "frame.count-little-endian/*-258",
    # Small worlds, and short rounds.
    "join.waits-for-all",
    "peer.index-follows-rank",
    "allreduce.star/*/size-?",
    "allreduce.star/*/waits-for-?",
    "allreduce.any-sequence/*/same-*",
    "allreduce.any-length/*/1-to-70",
    "allreduce.empty",
    # Short frames that are split, or joined in one write.
    "stream.split/*-in-*",
    "stream.split/*/rank-*",
    "stream.coalesced/*/frames-short",
    "stream.coalesced/*/rank-*",
    # Longer frames, and then special values, which are also tried in long frames.
    "frame.any-length/*/around-*",
    "frame.count-little-endian",
    "allreduce.any-length",
    "frame.bits-preserved/*/send-*",
    "frame.bits-preserved/*/recv-*",
    "sum.signed-zero",
    "sum.subnormals",
    "sum.float32",
    "sum.non-finite",
    "sum.rank-order",
    "frame.any-length",
    "allreduce.star",
    "allreduce.world-of-one",
    "info.rank",
    "info.world-size",
    "join.starts-afresh/*ing",
    "range.world-size",
    "allreduce.real-processes",
    # Errors.
    "join.world-size-positive",
    "join.worker-rank-positive",
    "join.rank-in-range",
    "join.nobody-listening",
    "peer.index-in-range",
    "peer.independent",
    "mismatch.is-an-error/coordinator/*",
    "mismatch.is-an-error/worker/*",
    "failure.end-of-stream",
    "failure.buffer-unchanged",
    "mismatch.no-result",
    "mismatch.is-an-error",
    "join.bad-announcement",
    # Full buffers, before the cases that kill a peer while they are full.
    "stream.slow-reader",
    "range.frame-size",
    # The longest `should` cases start early, so that no xdist worker is left with them at the end.
    "deadline.join",
    "deadline.call",
    "growth.over-calls",
)
# These globs override `_STAGES`: their cases run later, in this order. Most of them rely on nearly
# every earlier case.
_LATE = (
    *("*/*/*runs*", "*/*/near-repeats*", "*/*/related-inputs", "*/*/chunks-of-*"),
    *("stream.coalesced/*/read-ahead-*", "stream.combined/[cw]*/[!g]*"),
    *("*/*/read-ahead-*", "*/*/writes-during-*", "*/*/burst-then-*"),
    *("*/*/after-a-failed-recv", "*/*/generated*", "*/scenario/*"),
    # The two longest cases are kept apart, so that one xdist worker does not get both.
    *("history.long-life/coordinator/*", "history.backlog", "history.long-life"),
    # Short cases come last, to even out the xdist workers.
    *("limit.*", "message.*", "process.no-checker-report", "process.clean-exit"),
)
_RULE_PLACES = {rule_id: place for place, rule_id in enumerate(RULES)}


@functools.cache
def running_order(case: Case, is_hold: bool) -> tuple[bool, bool, int, int, int]:
    """Return the case's sort key. `must` cases come first, and each level ends with its holds."""
    return (
        case.rule.level != "must",
        is_hold,
        _first_match(case, _LATE, -1),
        _first_match(case, _STAGES, len(_STAGES)),
        _RULE_PLACES[case.rule.id],
    )


def _first_match(case: Case, globs: tuple[str, ...], otherwise: int) -> int:
    return next(
        (place for place in _candidate_places(case.rule.id, globs) if case.matches(globs[place])),
        otherwise,
    )


@functools.cache
def _candidate_places(rule_id: str, globs: tuple[str, ...]) -> list[int]:
    """Return the indices of the globs that can match this rule's cases. Trying them all is slow."""
    starts = (glob.partition("/")[0].partition("*")[0] for glob in globs)
    return [place for place, start in enumerate(starts) if rule_id.startswith(start)]
