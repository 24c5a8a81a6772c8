"""Causes in how a port handles trouble, such as a mismatch, a dead peer or a deadline."""

from dataclasses import replace
from signal import Signals

from conformance.diagnosis.cause import Causes
from conformance.diagnosis.evidence import CALLS, ROUNDS, Evidence
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.model.events import BytesWritten, Exited, Request, Stalled
from conformance.model.violation import Check
from conformance.spec.rules import MAX_ELEMENTS

# Any case can meet these crashes as it ends, whatever it is about, so they are a separate list that
# is tried early.
CRASHES = Causes[Evidence]()
FAILURES = Causes[Evidence]()

_CLOSE = "{port} close"
_CLOSE_AFTER_RESET = "{peer} resets\nwait\n{port} close"


def _has_dead_peer(evidence: Evidence) -> bool:
    return any(peer.hung_up for peer in evidence.peers.values())


def _is_before_close(evidence: Evidence) -> bool:
    """True if a scripted peer got the unexpected bytes before the adapter was told to close."""
    closes = [
        request.time
        for request in evidence.all(Request)
        if request.verb == "close" and request.lane == evidence.lane
    ]
    return evidence.stream is not None and all(evidence.stream.time < time for time in closes)


@FAILURES.add("a write to a closed connection kills the process with SIGPIPE", "failure.dead-peer")
def sigpipe(evidence: Evidence) -> object:
    return _has_dead_peer(evidence) and any(
        exited.signal is Signals.SIGPIPE for exited in evidence.all(Exited)
    )


@CRASHES.add("a peer's reset makes the process exit, even between calls", "failure.dead-peer")
def reset_kills(evidence: Evidence) -> object:
    return (
        evidence.kind == "crash"
        and not evidence.failure_in(_CLOSE)
        and evidence.failure_in(_CLOSE_AFTER_RESET)
    )


@FAILURES.add("a failed all-reduce changes the caller's buffer", "failure.buffer-unchanged")
def buffer_changed(evidence: Evidence) -> object:
    arrays = evidence.violation.arrays if evidence.check is Check.UNCHANGED_BUFFER else None
    return arrays and len(arrays.seen) == len(arrays.expected)


@FAILURES.add("bytes are written at close", "frame.no-extra-bytes")
def goodbye(evidence: Evidence) -> object:
    is_extra = evidence.check in (Check.SILENCE, Check.NO_FRAME) and evidence.last_verb == "close"
    return (
        is_extra
        and (evidence.status == "ok" or evidence.failure_in(_CLOSE))
        and not _is_before_close(evidence)
    )


@FAILURES.add("the coordinator sends a result although the round failed", "mismatch.no-result")
def result_after_failure(evidence: Evidence) -> object:
    has_count = (
        evidence.stream
        and int.from_bytes(evidence.stream.received[:4], "little") == evidence.length
    )
    return evidence.check is Check.NO_FRAME and has_count and evidence.control_passes


@FAILURES.add("bytes are written to a peer after an error", "frame.no-extra-bytes")
def error_is_sent(evidence: Evidence) -> object:
    return (
        evidence.check in (Check.SILENCE, Check.NO_FRAME)
        and evidence.status == "error"
        and evidence.control_passes
    )


@FAILURES.add("bytes of a failed round are used in the next one", "mismatch.no-stale-round")
def stale_round(evidence: Evidence) -> object:
    return (
        evidence.check is Check.VALUES
        and evidence.verb in ROUNDS
        and evidence.has_failed_before
        and evidence.control_passes
    )


@FAILURES.add("memory is allocated from an unchecked count", "limit.huge-count")
def unchecked_allocation(evidence: Evidence) -> object:
    return evidence.has_huge_count and evidence.kind == "crash" and evidence.control_passes


@FAILURES.add("a huge count wraps around, is cut short or is read as signed", "failure.huge-count")
def count_wraps(evidence: Evidence) -> object:
    if not (evidence.has_huge_count and evidence.check is Check.ERROR and evidence.kind == "wrong"):
        return False
    # A port that accepts any count, or any end of a stream, would succeed here too. Rule that out.
    step = evidence.sketch.control().alone(length=3)
    others = [replace(step, ends_at=4), replace(step, ends_at=8)]
    if evidence.verb in ROUNDS:
        others += [replace(step, surplus=1), replace(step, surplus=-1)]
    return all(map(evidence.passes, [step, *others]))


@FAILURES.add("a frame of another length than the buffer's is not refused", "mismatch.is-an-error")
def length_not_checked(evidence: Evidence) -> object:
    return evidence.sketch.surplus and evidence.is_not_refused and evidence.control_passes


@FAILURES.add(
    "the coordinator watches only the worker that it is reading", "failure.noticed-promptly"
)
def reads_in_turn(evidence: Evidence) -> object:
    has_silent_peer = any(
        not sent and not evidence.peers[index].hung_up for index, sent in evidence.due.items()
    )
    is_stuck = evidence.kind == "hang" and evidence.sketch.ends_at is not None
    return is_stuck and has_silent_peer and evidence.passes(evidence.sketch)


@FAILURES.add("the end of the stream {effect}", "failure.end-of-stream")
def end_of_stream(evidence: Evidence) -> object:
    effects = {
        "wrong": "is not reported as an error",
        "hang": "is missed",
        "crash": "makes the process exit",
    }
    is_truncated = evidence.sketch.ends_at is not None and evidence.is_not_refused
    return is_truncated and evidence.control_passes and {"effect": effects[evidence.kind]}


@FAILURES.add("a write to a dead peer {effect}")
def dead_peer(evidence: Evidence) -> object:
    effects = {
        "wrong": "is reported as a success",
        "hang": "never returns",
        "crash": "makes the process exit",
    }
    if not (
        _has_dead_peer(evidence)
        and evidence.verb in ("send", *ROUNDS)
        and evidence.last_verb in CALLS
    ):
        return False
    is_sent = all(sent and sent.is_complete for sent in evidence.due.values())
    has_symptom = (
        evidence.check in (Check.ERROR, Check.REPLY, Check.ALIVE) and evidence.kind in effects
    )
    return (
        is_sent and has_symptom and evidence.control_passes and {"effect": effects[evidence.kind]}
    )


@FAILURES.add("a failed round leaves the other workers waiting", "failure.others-told")
def others_not_told(evidence: Evidence) -> object:
    return (
        evidence.check is Check.END and evidence.last_verb in ROUNDS and evidence.status == "error"
    )


@FAILURES.add("the deadline starts again whenever bytes arrive", "deadline.call")
def deadline_per_read(evidence: Evidence) -> object:
    drips = [write for write in evidence.all(BytesWritten) if write.size == 1]
    if not (evidence.has_deadline and evidence.kind == "hang" and len(drips) > 1):
        return False
    return evidence.survives(_await_deadline, evidence.verb)


def _await_deadline(world: World, verb: str) -> None:
    """Pass only if a call with a deadline of 500 ms ends in an error when its peer does nothing."""
    rank = world.spawn("the adapter")
    rank.request("timeout", 500).expect_ok()
    if verb == "coordinator":
        call = world.start_coordinator(2, rank)
    else:
        scripted = ScriptedWorld.join(world, rank=rank)
        scripted.peers[0].stop_reading()
        if verb == "send":
            call = rank.send(0, world.fresh(MAX_ELEMENTS // 2))
        else:
            call = rank.request(verb, 0 if verb == "recv" else world.fresh(3))
    world.loop.pause(2, until=call.has_replied)
    call.expect_error()


@FAILURES.add("the deadline starts again at each step of a call or join")
def deadline_per_step(evidence: Evidence) -> object:
    return evidence.check is Check.DEADLINE and evidence.survives(_await_deadline, evidence.verb)


@FAILURES.add("the deadline is not applied to {wait}")
def deadline_ignored(evidence: Evidence) -> object:
    waits = {"coordinator": "the join", "worker": "the join", "send": "a write"}
    is_stuck = (
        evidence.has_deadline
        and evidence.kind == "hang"
        and evidence.check in (Check.ERROR, Check.REPLY, Check.DEADLINE)
    )
    stalls = evidence.all(Stalled)
    is_writing = stalls and stalls[-1].is_stalled
    wait = waits.get(evidence.verb, "a write" if is_writing else "a read")
    return is_stuck and evidence.control_passes and {"wait": wait}


@FAILURES.add("the deadline comes too early", "deadline.call")
def deadline_early(evidence: Evidence) -> object:
    is_timed = evidence.rule_id == "deadline.call" and evidence.verb in CALLS
    return (
        is_timed
        and evidence.check is Check.WAITING
        and evidence.kind == "error"
        and evidence.control_passes
    )


@FAILURES.add("errors are not worded as the original's", "message.original-wording")
def wording(evidence: Evidence) -> object:
    return evidence.check is Check.WORDING and evidence.control_passes


@FAILURES.add("errors do not name the rank at fault", "message.names-the-rank")
def rank_not_named(evidence: Evidence) -> object:
    return evidence.check is Check.RANK_IN_MESSAGE and evidence.control_passes
