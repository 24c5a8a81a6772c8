"""Mistakes that show when something else has gone wrong: a mismatch, a dead peer, a deadline."""

from dataclasses import replace
from signal import Signals

from conformance.diagnosis.cause import Causes
from conformance.diagnosis.evidence import CALLS, ROUNDS, Evidence
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.model.events import BytesWritten, Exited, Request, Stalled
from conformance.model.violation import Check
from conformance.spec.rules import MAX_ELEMENTS

# A death that any case can meet as it ends, whatever the case is about.
DEATHS = Causes[Evidence]()
FAILURES = Causes[Evidence]()

_CLOSE = "{port} close"
_CLOSE_AFTER_RESET = "{peer} resets\nwait\n{port} close"


def _has_dead_peer(e: Evidence) -> bool:
    return any(it.hung_up for it in e.peers.values())


def _is_before_close(e: Evidence) -> bool:
    """Whether the bytes that a scripted peer should not have came before any `close`."""
    closes = [it.time for it in e.all(Request) if it.verb == "close" and it.lane == e.lane]
    return e.stream is not None and all(e.stream.time < time for time in closes)


@FAILURES.add("a write to a closed connection kills the process with SIGPIPE", "failure.dead-peer")
def sigpipe(e: Evidence) -> object:
    return _has_dead_peer(e) and any(it.signal is Signals.SIGPIPE for it in e.all(Exited))


@DEATHS.add("a peer's reset makes the process exit, even between calls", "failure.dead-peer")
def reset_kills(e: Evidence) -> object:
    return e.kind == "crash" and not e.failure_in(_CLOSE) and e.failure_in(_CLOSE_AFTER_RESET)


@FAILURES.add("a failed all-reduce changes the caller's buffer", "failure.buffer-unchanged")
def buffer_changed(e: Evidence) -> object:
    arrays = e.violation.arrays if e.check is Check.UNCHANGED_BUFFER else None
    return arrays and len(arrays.seen) == len(arrays.expected)


@FAILURES.add("bytes are written at close", "frame.no-extra-bytes")
def goodbye(e: Evidence) -> object:
    is_extra = e.check in (Check.SILENCE, Check.NO_FRAME) and e.last_verb == "close"
    return is_extra and (e.status == "ok" or e.failure_in(_CLOSE)) and not _is_before_close(e)


@FAILURES.add("the coordinator sends a result although the round failed", "mismatch.no-result")
def result_after_failure(e: Evidence) -> object:
    has_count = e.stream and int.from_bytes(e.stream.received[:4], "little") == e.length
    return e.check is Check.NO_FRAME and has_count and e.control_passes


@FAILURES.add("bytes are written to a peer after an error", "frame.no-extra-bytes")
def error_is_sent(e: Evidence) -> object:
    return e.check in (Check.SILENCE, Check.NO_FRAME) and e.status == "error" and e.control_passes


@FAILURES.add("bytes of a failed round are used in the next one", "mismatch.no-stale-round")
def stale_round(e: Evidence) -> object:
    return e.check is Check.VALUES and e.verb in ROUNDS and e.has_failed_before and e.control_passes


@FAILURES.add("memory is allocated from an unchecked count", "limit.huge-count")
def unchecked_allocation(e: Evidence) -> object:
    return e.has_huge_count and e.kind == "crash" and e.control_passes


@FAILURES.add("a huge count wraps around, is cut short or is read as signed", "failure.huge-count")
def count_wraps(e: Evidence) -> object:
    if not (e.has_huge_count and e.check is Check.ERROR and e.kind == "wrong"):
        return False
    # A port that takes any count, or any end of a stream, succeeds here too.
    step = e.sketch.control().alone(length=3)
    others = [replace(step, ends_at=4), replace(step, ends_at=8)]
    if e.verb in ROUNDS:
        others += [replace(step, surplus=1), replace(step, surplus=-1)]
    return all(map(e.passes, [step, *others]))


@FAILURES.add("a frame of another length than the buffer's is not refused", "mismatch.is-an-error")
def length_not_checked(e: Evidence) -> object:
    return e.sketch.surplus and e.is_not_refused and e.control_passes


@FAILURES.add(
    "the coordinator watches only the worker that it is reading", "failure.noticed-promptly"
)
def reads_in_turn(e: Evidence) -> object:
    has_silent_peer = any(not sent and not e.peers[it].hung_up for it, sent in e.due.items())
    is_stuck = e.kind == "hang" and e.sketch.ends_at is not None
    return is_stuck and has_silent_peer and e.passes(e.sketch)


@FAILURES.add("the end of the stream {effect}", "failure.end-of-stream")
def end_of_stream(e: Evidence) -> object:
    effects = {
        "wrong": "is not reported as an error",
        "hang": "is missed",
        "crash": "makes the process exit",
    }
    is_truncated = e.sketch.ends_at is not None and e.is_not_refused
    return is_truncated and e.control_passes and {"effect": effects[e.kind]}


@FAILURES.add("a write to a dead peer {effect}")
def dead_peer(e: Evidence) -> object:
    effects = {
        "wrong": "is reported as a success",
        "hang": "never returns",
        "crash": "makes the process exit",
    }
    if not (_has_dead_peer(e) and e.verb in ("send", *ROUNDS) and e.last_verb in CALLS):
        return False
    is_sent = all(it and it.is_complete for it in e.due.values())
    is_open = e.check in (Check.ERROR, Check.REPLY, Check.ALIVE) and e.kind in effects
    return is_sent and is_open and e.control_passes and {"effect": effects[e.kind]}


@FAILURES.add("a failed round leaves the other workers waiting", "failure.others-told")
def others_not_told(e: Evidence) -> object:
    return e.check is Check.END and e.last_verb in ROUNDS and e.status == "error"


@FAILURES.add("the deadline starts again whenever bytes arrive", "deadline.call")
def deadline_per_read(e: Evidence) -> object:
    drips = [it for it in e.all(BytesWritten) if it.size == 1]
    if not (e.has_deadline and e.kind == "hang" and len(drips) > 1):
        return False
    return e.survives(_silence, e.verb)


def _silence(world: World, verb: str) -> None:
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
def deadline_per_step(e: Evidence) -> object:
    return e.check is Check.DEADLINE and e.survives(_silence, e.verb)


@FAILURES.add("the deadline is not applied to {wait}")
def deadline_ignored(e: Evidence) -> object:
    waits = {"coordinator": "the join", "worker": "the join", "send": "a write"}
    is_stuck = (
        e.has_deadline
        and e.kind == "hang"
        and e.check in (Check.ERROR, Check.REPLY, Check.DEADLINE)
    )
    stalls = e.all(Stalled)
    is_writing = stalls and stalls[-1].is_stalled
    wait = waits.get(e.verb, "a write" if is_writing else "a read")
    return is_stuck and e.control_passes and {"wait": wait}


@FAILURES.add("the deadline comes too early", "deadline.call")
def deadline_early(e: Evidence) -> object:
    is_timed = e.rule_id == "deadline.call" and e.verb in CALLS
    return is_timed and e.check is Check.WAITING and e.kind == "error" and e.control_passes


@FAILURES.add("errors are not worded as the original's", "message.original-wording")
def wording(e: Evidence) -> object:
    return e.check is Check.WORDING and e.control_passes


@FAILURES.add("errors do not name the rank at fault", "message.names-the-rank")
def rank_not_named(e: Evidence) -> object:
    return e.check is Check.RANK_IN_MESSAGE and e.control_passes
