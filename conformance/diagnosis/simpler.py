"""Whether a case fails without the circumstance that it is about.

A case about a hold or a deadline also moves frames, and may fill a buffer or cut a frame on the
way. So its steps are first tried alone, and with each such *condition* that it had. If one of
those experiments fails, that failure is diagnosed, and the case's circumstance is not blamed.
"""

from collections.abc import Iterator
from dataclasses import replace

from conformance.diagnosis.causes.adapter import ADAPTER
from conformance.diagnosis.causes.circumstances import LEAKS
from conformance.diagnosis.causes.stream import FILLING_LENGTH, LONG, read_ahead
from conformance.diagnosis.evidence import CALLS, READS, ROUNDS, Evidence
from conformance.diagnosis.sketch import PlainCall, Sketch
from conformance.model.case import BOTH
from conformance.model.events import Elided, Stalled
from conformance.model.violation import Check, Violation
from conformance.network.buffers import BEYOND_SMALL_BUFFERS

# A stream that is out of step can fail any of these.
_OF_FRAMES = (
    *(Check.ALIVE, Check.REPLY, Check.REPLY_ENDS, Check.SUCCESS, Check.VALUES, Check.PATIENCE),
    *(Check.ERROR, Check.WAITING, Check.FRAME, Check.NO_FRAME, Check.SILENCE, Check.READING),
)
# More would be a backlog, which is a circumstance itself.
_STALLED_STEPS = 8
_EVERY_CALL = """
    {port} send 3 to {peer}
    {port} recv from {peer}
    {peer} writes frame 2
    {port} allreduce 5 exact
    {peer} writes frame 5 exact
"""


def simpler_failure(e: Evidence) -> Evidence | None:
    """The most basic experiment whose failure accounts for this one."""
    if not e.sketch.role or e.check in (*LEAKS, Check.ASSERTION):
        return None
    # These are the adapter's own mistakes, but an endless reply may be the array of a wrong count.
    is_of_adapter = e.kind in ("unsupported", "malformed") or ADAPTER.first(e.violation)
    if is_of_adapter and e.check is not Check.REPLY_ENDS:
        return None
    if e.is_among_processes and e.check is Check.UNCHANGED_BUFFER:
        return None
    failure = next(filter(None, _failures(e)), None)
    return e.of(failure) if failure else None


def _failures(e: Evidence) -> Iterator[Violation | None]:
    sketchs = [e.sketch]
    if e.is_among_processes:
        # The rank that shows a fault need not have it, so each role is tried on scripted peers.
        steps = tuple(replace(step, peer=0) for step in e.sketch.steps)
        sketchs = [replace(e.sketch, role=role, steps=steps) for role in BOTH]

    def alike(sketch: Sketch) -> Violation | None:
        failure = e.experiments.play(sketch)
        return failure if e.is_among_processes or e.resembles(failure) else None

    for sketch in sketchs:
        yield alike(Sketch.plain(sketch.role, e.verb if e.verb in CALLS else None))
        yield alike(sketch.control())
    for sketch in sketchs:
        yield from _out_of_order(e, sketch)
        if e.check in _OF_FRAMES:
            for with_condition in (_with_bad_index, _in_pieces, _with_full_buffers, _written_ahead):
                yield from with_condition(e, sketch.control())
        yield alike(replace(sketch, surplus=0, ends_at=None))
        # Such a case never came to its own circumstance.
        if e.violation.in_setup or (e.violation.rule and e.violation.rule.id != e.rule_id):
            yield alike(sketch)


def _out_of_order(e: Evidence, sketch: Sketch) -> Iterator[Violation | None]:
    # The order in which real processes connected is not known.
    if sketch.role == "coordinator" and (sketch.order or e.is_among_processes):
        yield _only_with(e, Sketch(sketch.role, (PlainCall("send", 3),), size=3, order=(2, 1)))


def _with_bad_index(e: Evidence, sketch: Sketch) -> Iterator[Violation | None]:
    # The array itself may be what the port mishandles, whichever peer it is for.
    if e.calls and e.names_no_peer(e.calls[-1]) and e.own and e.peers:
        yield e.experiments.play(replace(sketch, steps=(PlainCall("send", e.own.length),)))
    verbs = {call.verb for call in e.calls[:-1] if e.names_no_peer(call)}
    # Only refused calls move no bytes.
    if any(past.calls and not past.size for past in e.all(Elided)):
        verbs = {"send", "recv"}
    for verb in sorted(verbs):
        bad_call = "{port} send 3 to index 1" if verb == "send" else "{port} recv from index 1"
        if e.experiments.play_text(sketch.role, _EVERY_CALL) is None:
            yield e.experiments.play_text(sketch.role, bad_call + _EVERY_CALL)


def _in_pieces(e: Evidence, sketch: Sketch) -> Iterator[Violation | None]:
    for step in _longest_of_each(sketch, READS):
        # A long frame is cut by chance.
        if e.has_split_frame or step.length >= LONG:
            for length in (3, step.length):
                cuts = (2, 4, 6, max(12, 2 * length))
                yield _only_with(e, Sketch(sketch.role, (PlainCall(step.verb, length),), cuts=cuts))


def _with_full_buffers(e: Evidence, sketch: Sketch) -> Iterator[Violation | None]:
    writes = _longest_of_each(sketch, ("send", *ROUNDS))
    may_fill = e.all(Stalled) or any(step.length >= FILLING_LENGTH for step in writes)
    if not (writes and may_fill):
        return
    for step in writes:
        steps = (PlainCall(step.verb, BEYOND_SMALL_BUFFERS),) * 2
        yield _only_with(e, Sketch(sketch.role, steps, stalls=True))
    yield e.experiments.play(replace(sketch, steps=sketch.steps[-_STALLED_STEPS:], stalls=True))
    if e.last_verb == "close" and e.verb == "send":
        closing = f"{{peer}} reads slowly\n{{port}} send {e.length} to {{peer}}\n{{port}} close"
        yield e.experiments.play_text(sketch.role, closing)


def _written_ahead(e: Evidence, sketch: Sketch) -> Iterator[Violation | None]:
    # What real processes wrote is not known, nor is the early part of a long life.
    places = [0, 1] if e.is_among_processes or e.all(Elided) else e.queued
    for step in _longest_of_each(sketch, ("recv", "allreduce")):
        for with_rank in sorted({place == 0 for place in places}):
            is_possible = sketch.role == "coordinator" or not with_rank
            if is_possible and e.passes(Sketch.plain(sketch.role, step.verb)):
                yield e.experiments.play_text(sketch.role, read_ahead(step.verb, with_rank))


def _longest_of_each(sketch: Sketch, verbs: tuple[str, ...]) -> list[PlainCall]:
    by_length = sorted(sketch.steps, key=lambda step: step.length)
    longest = {step.verb: step for step in by_length}
    return [longest[verb] for verb in verbs if verb in longest]


def _only_with(e: Evidence, sketch: Sketch) -> Violation | None:
    """Its lengths are not the case's, so a failure counts only if the condition is to blame."""
    failure = e.experiments.play(sketch)
    return failure if failure and e.passes(sketch.control()) else None
