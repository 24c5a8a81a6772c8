"""Mistakes that show only after a hold. They are tried if the same calls pass without it."""

from conformance.diagnosis.cause import Causes
from conformance.diagnosis.evidence import Evidence
from conformance.model.events import Place
from conformance.model.violation import Check

TIMERS = Causes[Evidence]()

_BETWEEN_CALLS = (Place.IDLE, Place.UNREAD, Place.IN_USE)
_STALLED = (Place.READER, Place.CLOSE)
_IN_A_FRAME = (Place.IN_COUNT, Place.IN_VALUES)
# A timeout that is shorter than this also fails the pauses of stream.split.
_SHORT_SECONDS = 1.2


def _is_at(e: Evidence, *places: Place) -> bool:
    return e.hold is not None and e.hold.place in places


@TIMERS.add("a short timeout is built in", "stream.split")
def short_timeout(e: Evidence) -> object:
    return e.check is Check.PATIENCE and e.hold and e.hold.seconds < _SHORT_SECONDS


@TIMERS.add("a deadline of under 10 seconds is built in", "deadline.default")
def impatient(e: Evidence) -> object:
    return e.check is Check.PATIENCE


@TIMERS.add("a wait that times out is taken for a success")
def timeout_is_success(e: Evidence) -> object:
    return e.returned_early or (e.check is Check.ERROR and e.kind == "wrong")


@TIMERS.add("after a timeout, the next call goes on in a stream that is out of step")
def used_after_timeout(e: Evidence) -> object:
    return e.has_failed_before and e.status == "ok" and e.check in (Check.VALUES, Check.FRAME)


@TIMERS.add("bytes are written while none are due, such as a keep-alive", "time.idle")
def keep_alive(e: Evidence) -> object:
    if (
        not (e.hold and e.stream and e.stream.received)
        or _is_at(e, *_STALLED)
        or e.status == "error"
    ):
        return False
    came_during_hold = e.hold.time < e.stream.time < e.hold.time + e.hold.seconds
    is_extra = not e.stream.expected.startswith(e.stream.received[:4])
    return came_during_hold and is_extra


@TIMERS.add("a call that does not wait fails because time has passed")
def fails_at_once(e: Evidence) -> object:
    return _is_at(e, *_BETWEEN_CALLS) and e.kind == "error"


@TIMERS.add("frames that wait long to be read are lost or spoilt", "time.idle")
def unread_frames_expire(e: Evidence) -> object:
    return _is_at(e, Place.UNREAD) and e.verb == "recv" and e.kind in ("wrong", "hang")


@TIMERS.add("a long pause inside a frame puts the stream out of step", "stream.split")
def pause_in_frame(e: Evidence) -> object:
    is_held_call = e.hold and e.calls[-1].time < e.hold.time
    return _is_at(e, *_IN_A_FRAME) and is_held_call and e.check in (Check.VALUES, Check.FRAME)


@TIMERS.add("close discards bytes that were sent but not delivered", "stream.queued-before-close")
def close_gives_up(e: Evidence) -> object:
    return _is_at(e, Place.CLOSE) and e.is_cut_short


@TIMERS.add("bytes are lost or spoilt when a reader stalls for long", "stream.slow-reader")
def write_gives_up(e: Evidence) -> object:
    return _is_at(e, Place.READER) and e.check is Check.FRAME
