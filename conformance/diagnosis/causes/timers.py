"""Causes that show only after a hold, in which the suite lets a long time pass.

They are tried on a failure that followed a hold or very many calls, and only if the same calls pass
on their own.
"""

from conformance.diagnosis.cause import Causes
from conformance.diagnosis.evidence import Evidence
from conformance.model.events import Place
from conformance.model.violation import Check
from conformance.scenario.model import SHORTEST_DEADLINE

TIMERS = Causes[Evidence]()

_BETWEEN_CALLS = (Place.IDLE, Place.UNREAD, Place.IN_USE)
_STALLED = (Place.READER, Place.CLOSE)
_IN_A_FRAME = (Place.IN_COUNT, Place.IN_VALUES)


def _is_held_at(evidence: Evidence, *places: Place) -> bool:
    return evidence.hold is not None and evidence.hold.place in places


@TIMERS.add("a short timeout is built in", "stream.split")
def short_timeout(evidence: Evidence) -> object:
    return (
        evidence.check is Check.PATIENCE
        and evidence.hold
        and evidence.hold.seconds < SHORTEST_DEADLINE
    )


@TIMERS.add("a deadline of under 10 seconds is built in", "deadline.default")
def impatient(evidence: Evidence) -> object:
    return evidence.check is Check.PATIENCE


@TIMERS.add("a wait that times out is taken for a success")
def timeout_is_success(evidence: Evidence) -> object:
    return evidence.returned_early or (evidence.check is Check.ERROR and evidence.kind == "wrong")


@TIMERS.add("after a timeout, the next call goes on in a stream that is out of step")
def used_after_timeout(evidence: Evidence) -> object:
    return (
        evidence.has_failed_before
        and evidence.status == "ok"
        and evidence.check in (Check.VALUES, Check.FRAME)
    )


@TIMERS.add("bytes are written while none are due, such as a keep-alive", "time.idle")
def keep_alive(evidence: Evidence) -> object:
    if (
        not (evidence.hold and evidence.stream and evidence.stream.received)
        or _is_held_at(evidence, *_STALLED)
        or evidence.status == "error"
    ):
        return False
    came_during_hold = (
        evidence.hold.time < evidence.stream.time < evidence.hold.time + evidence.hold.seconds
    )
    is_extra = not evidence.stream.expected.startswith(evidence.stream.received[:4])
    return came_during_hold and is_extra


@TIMERS.add("a call that does not wait fails because time has passed")
def fails_at_once(evidence: Evidence) -> object:
    return _is_held_at(evidence, *_BETWEEN_CALLS) and evidence.kind == "error"


@TIMERS.add("frames that wait long to be read are lost or spoilt", "time.idle")
def unread_frames_expire(evidence: Evidence) -> object:
    return (
        _is_held_at(evidence, Place.UNREAD)
        and evidence.verb == "recv"
        and evidence.kind in ("wrong", "hang")
    )


@TIMERS.add("a long pause inside a frame puts the stream out of step", "stream.split")
def pause_in_frame(evidence: Evidence) -> object:
    is_held_call = evidence.hold and evidence.calls[-1].time < evidence.hold.time
    return (
        _is_held_at(evidence, *_IN_A_FRAME)
        and is_held_call
        and evidence.check in (Check.VALUES, Check.FRAME)
    )


@TIMERS.add("close discards bytes that were sent but not delivered", "stream.queued-before-close")
def close_gives_up(evidence: Evidence) -> object:
    return _is_held_at(evidence, Place.CLOSE) and evidence.is_cut_short


@TIMERS.add("bytes are lost or spoilt when a reader stalls for long", "stream.slow-reader")
def write_gives_up(evidence: Evidence) -> object:
    return _is_held_at(evidence, Place.READER) and evidence.check is Check.FRAME
