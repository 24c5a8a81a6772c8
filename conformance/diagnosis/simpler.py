"""Looks for a simpler run that fails, before a case's own circumstance is blamed.

A case's *circumstance* is what the case is about, such as a hold or a deadline. On the way, the
case also meets ordinary *conditions*, such as a full send buffer or a frame that arrives in pieces.
So the case's calls are first played with simple peers, and then with each condition that the case
had. The first of these experiments to fail is diagnosed in place of the case.
"""

from collections.abc import Iterator
from dataclasses import replace

from conformance.diagnosis.causes.adapter import ADAPTER
from conformance.diagnosis.causes.circumstances import LEAKS
from conformance.diagnosis.causes.stream import FILLING_LENGTH, LONG_FRAME, read_ahead
from conformance.diagnosis.evidence import CALLS, READS, ROUNDS, Evidence
from conformance.diagnosis.sketch import PlainCall, Sketch
from conformance.model.case import BOTH
from conformance.model.events import Elided, Stalled
from conformance.model.violation import Check, Violation
from conformance.network.buffers import BEYOND_SMALL_BUFFERS

# A port that loses its place in a stream can fail any of these checks.
_FRAME_CHECKS = (
    *(Check.ALIVE, Check.REPLY, Check.REPLY_ENDS, Check.SUCCESS, Check.VALUES, Check.PATIENCE),
    *(Check.ERROR, Check.WAITING, Check.FRAME, Check.NO_FRAME, Check.SILENCE, Check.READING),
)
# More calls behind a stalled reader would be a backlog, which is a circumstance of its own.
_MOST_STALLED_STEPS = 8
_EVERY_CALL = """
    {port} send 3 to {peer}
    {port} recv from {peer}
    {peer} writes frame 2
    {port} allreduce 5 exact
    {peer} writes frame 5 exact
"""


def simpler_failure(evidence: Evidence) -> Evidence | None:
    """Return the evidence of the most basic experiment that accounts for the failure, if any."""
    if not evidence.sketch.role or evidence.check in (*LEAKS, Check.ASSERTION):
        return None
    # No experiment explains a mistake of the adapter itself. An endless reply is the exception,
    # since the port may have misread a count and returned a huge array.
    is_bad_reply = evidence.kind in ("unsupported", "malformed")
    if (
        is_bad_reply or ADAPTER.first(evidence.violation)
    ) and evidence.check is not Check.REPLY_ENDS:
        return None
    if evidence.is_among_processes and evidence.check is Check.UNCHANGED_BUFFER:
        return None
    failure = next(filter(None, _failures(evidence)), None)
    return evidence.of(failure) if failure else None


def _failures(evidence: Evidence) -> Iterator[Violation | None]:
    """Run the experiments one by one, the most basic first, and yield each one's violation.

    Yield None for an experiment that passes, or whose failure seems unrelated to the case's.
    """
    sketches = [evidence.sketch]
    if evidence.is_among_processes:
        # The rank that shows a fault may not be the faulty one, so try each role with scripted
        # peers.
        steps = tuple(replace(step, peer=0) for step in evidence.sketch.steps)
        sketches = [replace(evidence.sketch, role=role, steps=steps) for role in BOTH]

    def similar_failure(sketch: Sketch) -> Violation | None:
        failure = evidence.experiments.play(sketch)
        return failure if evidence.is_among_processes or evidence.resembles(failure) else None

    for sketch in sketches:
        yield similar_failure(
            Sketch.plain(sketch.role, evidence.verb if evidence.verb in CALLS else None)
        )
        yield similar_failure(sketch.control())
    for sketch in sketches:
        yield from _out_of_order(evidence, sketch)
        if evidence.check in _FRAME_CHECKS:
            for with_condition in (_with_bad_index, _in_pieces, _with_full_buffers, _written_ahead):
                yield from with_condition(evidence, sketch.control())
        yield similar_failure(replace(sketch, surplus=0, ends_at=None))
        # A case that failed in its set-up, or on another rule, never reached its own circumstance.
        if evidence.violation.in_setup or (
            evidence.violation.rule and evidence.violation.rule.id != evidence.rule_id
        ):
            yield similar_failure(sketch)


def _out_of_order(evidence: Evidence, sketch: Sketch) -> Iterator[Violation | None]:
    # The order in which real processes connected is not known.
    if sketch.role == "coordinator" and (sketch.order or evidence.is_among_processes):
        yield _failure_due_to_condition(
            evidence, Sketch(sketch.role, (PlainCall("send", 3),), size=3, order=(2, 1))
        )


def _with_bad_index(evidence: Evidence, sketch: Sketch) -> Iterator[Violation | None]:
    # The port may mishandle the array and not the index, so send that length to a valid peer.
    if (
        evidence.calls
        and evidence.names_no_peer(evidence.calls[-1])
        and evidence.own_array
        and evidence.peers
    ):
        yield evidence.experiments.play(
            replace(sketch, steps=(PlainCall("send", evidence.own_array.length),))
        )
    verbs = {call.verb for call in evidence.calls[:-1] if evidence.names_no_peer(call)}
    # Elided calls that moved no bytes must have been refused for their peer index.
    if any(past.calls and not past.size for past in evidence.all(Elided)):
        verbs = {"send", "recv"}
    for verb in sorted(verbs):
        bad_call = "{port} send 3 to index 1" if verb == "send" else "{port} recv from index 1"
        if evidence.experiments.play_text(sketch.role, _EVERY_CALL) is None:
            yield evidence.experiments.play_text(sketch.role, bad_call + _EVERY_CALL)


def _in_pieces(evidence: Evidence, sketch: Sketch) -> Iterator[Violation | None]:
    for step in _longest_of_each(sketch, READS):
        # A long frame arrives in pieces even if the peer writes it whole.
        if evidence.has_split_frame or step.length >= LONG_FRAME:
            for length in (3, step.length):
                cuts = (2, 4, 6, max(12, 2 * length))
                yield _failure_due_to_condition(
                    evidence, Sketch(sketch.role, (PlainCall(step.verb, length),), cuts=cuts)
                )


def _with_full_buffers(evidence: Evidence, sketch: Sketch) -> Iterator[Violation | None]:
    writes = _longest_of_each(sketch, ("send", *ROUNDS))
    may_fill = evidence.all(Stalled) or any(step.length >= FILLING_LENGTH for step in writes)
    if not (writes and may_fill):
        return
    for step in writes:
        steps = (PlainCall(step.verb, BEYOND_SMALL_BUFFERS),) * 2
        yield _failure_due_to_condition(evidence, Sketch(sketch.role, steps, stalls=True))
    yield evidence.experiments.play(
        replace(sketch, steps=sketch.steps[-_MOST_STALLED_STEPS:], stalls=True)
    )
    if evidence.last_verb == "close" and evidence.verb == "send":
        closing = (
            f"{{peer}} reads slowly\n{{port}} send {evidence.length} to {{peer}}\n{{port}} close"
        )
        yield evidence.experiments.play_text(sketch.role, closing)


def _written_ahead(evidence: Evidence, sketch: Sketch) -> Iterator[Violation | None]:
    # The events show neither the writes of real processes nor elided writes, so try both a frame
    # behind the rank (position 0) and a frame behind a frame.
    positions = (
        [0, 1] if evidence.is_among_processes or evidence.all(Elided) else evidence.queued_positions
    )
    for step in _longest_of_each(sketch, ("recv", "allreduce")):
        for with_rank in sorted({position == 0 for position in positions}):
            is_possible = sketch.role == "coordinator" or not with_rank
            if is_possible and evidence.passes(Sketch.plain(sketch.role, step.verb)):
                yield evidence.experiments.play_text(sketch.role, read_ahead(step.verb, with_rank))


def _longest_of_each(sketch: Sketch, verbs: tuple[str, ...]) -> list[PlainCall]:
    by_length = sorted(sketch.steps, key=lambda step: step.length)
    longest = {step.verb: step for step in by_length}
    return [longest[verb] for verb in verbs if verb in longest]


def _failure_due_to_condition(evidence: Evidence, sketch: Sketch) -> Violation | None:
    """Play the sketch, and return its failure only if its control passes.

    The sketch has other lengths than the case, so it could fail for an unrelated reason.
    """
    failure = evidence.experiments.play(sketch)
    return failure if failure and evidence.passes(sketch.control()) else None
