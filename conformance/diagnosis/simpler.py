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
from conformance.diagnosis.scenario import Scenario, Step
from conformance.harness.expect import expect_frame
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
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


def simpler_failure(e: Evidence) -> Evidence | None:
    """The most basic experiment whose failure accounts for this one."""
    if not e.scenario.role or e.check in (*LEAKS, Check.ASSERTION):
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
    scenarios = [e.scenario]
    if e.is_among_processes:
        # The rank that shows a fault need not have it, so each role is tried on scripted peers.
        steps = tuple(replace(step, peer=0) for step in e.scenario.steps)
        scenarios = [replace(e.scenario, role=role, steps=steps) for role in BOTH]

    def alike(scenario: Scenario) -> Violation | None:
        failure = e.experiments.play(scenario)
        return failure if e.is_among_processes or e.resembles(failure) else None

    for scenario in scenarios:
        yield alike(Scenario.plain(scenario.role, e.verb if e.verb in CALLS else None))
        yield alike(scenario.control())
    for scenario in scenarios:
        yield from _out_of_order(e, scenario)
        if e.check in _OF_FRAMES:
            for with_condition in (_with_bad_index, _in_pieces, _with_full_buffers, _written_ahead):
                yield from with_condition(e, scenario.control())
        yield alike(replace(scenario, surplus=0, ends_at=None))
        # Such a case never came to its own circumstance.
        if e.violation.in_setup:
            yield alike(scenario)


def _out_of_order(e: Evidence, scenario: Scenario) -> Iterator[Violation | None]:
    # The order in which real processes connected is not known.
    if scenario.role == "coordinator" and (scenario.order or e.is_among_processes):
        yield _only_with(e, Scenario(scenario.role, (Step("send", 3),), size=3, order=(2, 1)))


def _with_bad_index(e: Evidence, scenario: Scenario) -> Iterator[Violation | None]:
    # The array itself may be what the port mishandles, whichever peer it is for.
    if e.calls and e.names_no_peer(e.calls[-1]) and e.own and e.peers:
        yield e.experiments.play(replace(scenario, steps=(Step("send", e.own.length),)))
    verbs = {call.verb for call in e.calls[:-1] if e.names_no_peer(call)}
    # Only refused calls move no bytes.
    if any(past.calls and not past.size for past in e.all(Elided)):
        verbs = {"send", "recv"}
    for verb in sorted(verbs):
        if e.experiments.run(scenario.role, _use_after, None) is None:
            yield e.experiments.run(scenario.role, _use_after, verb)


def _use_after(world: World, bad_call: str | None) -> None:
    scripted = ScriptedWorld.join(world)
    if bad_call:
        arguments = [scripted.fresh(3)] if bad_call == "send" else []
        scripted.rank.request(bad_call, len(scripted.peers), *arguments).wait()
    scripted.check_usable()


def _in_pieces(e: Evidence, scenario: Scenario) -> Iterator[Violation | None]:
    sent = [frame for _, due in e.history for frame in due.values() if frame]
    is_cut = any(frame.cuts or not frame.is_complete for frame in sent)
    for step in _longest_of_each(scenario, READS):
        # A long frame is cut by chance.
        if is_cut or step.length >= LONG:
            for length in (3, step.length):
                whole = Scenario(scenario.role, (Step(step.verb, length),))
                yield _only_with(e, replace(whole, cuts=(2, 4, 6, max(12, 2 * length))))


def _with_full_buffers(e: Evidence, scenario: Scenario) -> Iterator[Violation | None]:
    writes = _longest_of_each(scenario, ("send", *ROUNDS))
    may_fill = e.all(Stalled) or any(step.length >= FILLING_LENGTH for step in writes)
    if not (writes and may_fill):
        return
    for step in writes:
        steps = (Step(step.verb, BEYOND_SMALL_BUFFERS),) * 2
        yield _only_with(e, Scenario(scenario.role, steps, stalls=True))
    yield e.experiments.play(replace(scenario, steps=scenario.steps[-_STALLED_STEPS:], stalls=True))
    if e.last_verb == "close" and e.verb == "send":
        yield e.experiments.run(scenario.role, _close_behind, e.length)


def _close_behind(world: World, length: int) -> None:
    scripted = ScriptedWorld.join(world)
    reader, values = scripted.peers[0], scripted.fresh(length)
    reader.stop_reading()
    sending = scripted.rank.send(0, values)
    reader.sip_until(sending.has_replied)
    sending.expect_ok()
    world.loop.await_idle(until=scripted.rank.close().has_replied)
    reader.resume_reading()
    expect_frame(reader, values)


def _written_ahead(e: Evidence, scenario: Scenario) -> Iterator[Violation | None]:
    # What real processes wrote is not known, nor is the early part of a long life.
    places = [0, 1] if e.is_among_processes or e.all(Elided) else e.queued
    for step in _longest_of_each(scenario, ("recv", "allreduce")):
        for with_rank in sorted({place == 0 for place in places}):
            is_possible = scenario.role == "coordinator" or not with_rank
            if is_possible and e.passes(Scenario.plain(scenario.role, step.verb)):
                yield e.experiments.run(scenario.role, read_ahead, step.verb, with_rank)


def _longest_of_each(scenario: Scenario, verbs: tuple[str, ...]) -> list[Step]:
    by_length = sorted(scenario.steps, key=lambda step: step.length)
    longest = {step.verb: step for step in by_length}
    return [longest[verb] for verb in verbs if verb in longest]


def _only_with(e: Evidence, scenario: Scenario) -> Violation | None:
    """Its lengths are not the case's, so a failure counts only if the condition is to blame."""
    failure = e.experiments.play(scenario)
    return failure if failure and e.passes(scenario.control()) else None
