"""Mistakes in what a call does: which peer it reaches, and which frames it exchanges."""

from dataclasses import replace

import numpy as np

from conformance.diagnosis.cause import Causes
from conformance.diagnosis.evidence import CALLS, ROUNDS, Evidence, array_of
from conformance.diagnosis.sketch import Sketch
from conformance.harness.expect import expect_frame
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.model.events import Stalled
from conformance.model.violation import Check
from conformance.spec.arrays import Bits, floats, same
from conformance.spec.decoder import Frame
from conformance.spec.oracle import frame

CALLING = Causes[Evidence]()

_COMPARED = 64


def _send_by_rank(world: World) -> None:
    scripted = ScriptedWorld.join(world)
    values = scripted.fresh(3)
    scripted.rank.send(1, values).expect_ok()
    expect_frame(scripted.peers[0], values)


def _other_peer_reached(e: Evidence) -> int | None:
    """The index of another peer than the call's, which got its frame or whose frame it took."""
    arrays, own = e.violation.arrays, e.own
    for index, peer in e.peers.items():
        if e.index in (None, index):
            continue
        if e.stream and e.stream.peer == peer.lane and own and own.length:
            if e.stream.received[4:].startswith(frame(own.start[:_COMPARED])[4:]):
                return index
        elif (
            arrays and len(arrays.seen) and any(same(it.values, arrays.seen) for it in peer.frames)
        ):
            return index
    return None


def _values_in_play(e: Evidence) -> list[Bits]:
    return [it.values for it in e.due.values() if it] + ([e.own.start] if e.own else [])


def _fails_on_these_values(e: Evidence) -> bool:
    """The call did not go through, though it does with ordinary values."""
    if e.verb not in CALLS or e.violation.arrays or e.check is Check.ERROR or not e.length:
        return False
    is_simple = not (e.has_failed_before or any(it.hung_up for it in e.connections))
    return is_simple and e.passes(e.sketch)


@CALLING.add("a peer index out of range is not refused", "peer.index-in-range")
def bad_index(e: Evidence) -> object:
    return e.calls and e.names_no_peer(e.calls[-1]) and e.is_not_refused


@CALLING.add("a bad peer index leaves the transport unusable", "peer.index-in-range")
def bad_index_breaks(e: Evidence) -> object:
    is_after_it = any(map(e.names_no_peer, e.calls[:-1])) and not e.violation.example
    return is_after_it and e.control_passes


@CALLING.add("a peer index is taken for the peer's rank", "peer.index-follows-rank")
def index_is_rank(e: Evidence) -> object:
    if e.role != "coordinator" or e.index is None:
        return False
    return not e.passes(Sketch.plain(e.role, "send")) and e.survives(_send_by_rank)


@CALLING.add("recv takes a frame from another peer that has one ready", "peer.independent")
def recv_from_anyone(e: Evidence) -> object:
    others_wait = any(peer.frames for index, peer in e.peers.items() if index != e.index)
    took_one = (e.returned_early and others_wait) or _other_peer_reached(e) is not None
    return e.verb == "recv" and took_one and e.passes(e.sketch)


@CALLING.add("peers are indexed in the order of connecting", "peer.index-follows-rank")
def indexed_by_connecting(e: Evidence) -> object:
    reached = _other_peer_reached(e)
    if reached is None or list(e.peers).index(reached) != e.index:
        return False
    return e.control_passes


@CALLING.add("a peer index reaches the wrong rank", "peer.index-follows-rank")
def wrong_peer(e: Evidence) -> object:
    return _other_peer_reached(e) is not None


@CALLING.add("a call on one peer is disturbed by another peer's bytes", "peer.independent")
def peers_interfere(e: Evidence) -> object:
    if e.verb not in ("send", "recv") or e.check is Check.ERROR:
        return False
    others = [it for index, peer in e.peers.items() if index != e.index for it in peer.frames]
    has_backlog = any(not it.is_complete for it in others) or e.rule_id == "peer.independent"
    return others and has_backlog and e.control_passes


def _fails_only_if_empty(e: Evidence) -> bool:
    if e.verb not in CALLS or e.length or e.check is Check.ERROR or not e.history:
        return False
    control = e.sketch.control()
    return not e.passes(control.alone()) and e.passes(control.alone(length=3))


@CALLING.add("an empty array {fate}", "frame.empty")
def empty_frame(e: Evidence) -> object:
    fate = "is an error" if e.kind == "error" else "is not treated as a frame"
    return e.verb not in ROUNDS and _fails_only_if_empty(e) and {"fate": fate}


@CALLING.add("an empty all-reduce {fate}", "allreduce.empty")
def empty_round(e: Evidence) -> object:
    fate = "is an error" if e.kind == "error" else "does not exchange its frames"
    return _fails_only_if_empty(e) and {"fate": fate}


@CALLING.add("the sum is not sent to every worker", "allreduce.star")
def sum_not_sent(e: Evidence) -> object:
    is_missing = e.check is Check.FRAME and e.stream and not e.stream.received
    is_done = e.role == "coordinator" and e.verb in ROUNDS and e.status == "ok"
    # Behind a stalled reader, it may only be held up.
    return is_missing and is_done and not e.all(Stalled)


@CALLING.add("a frame is written twice", "frame.no-extra-bytes")
def frame_written_twice(e: Evidence) -> object:
    extra = Frame(e.stream.received) if e.stream and e.check is Check.SILENCE else None
    is_a_frame = extra and extra.header == e.length > 0 and len(extra.raw) > 4
    return is_a_frame and e.status == "ok" and e.last_verb != "close"


@CALLING.add("other bytes are written after a frame", "frame.no-extra-bytes")
def bytes_after_frame(e: Evidence) -> object:
    # After an empty frame, they may as well be the rest of a count that is too wide.
    is_extra = e.check is Check.SILENCE and e.status == "ok" and e.last_verb in CALLS
    return is_extra and (e.length or e.passes(Sketch.plain(e.role, e.verb)))


@CALLING.add("an array of zeros is not sent or read like any other", "frame.any-length")
def zeros_are_special(e: Evidence) -> object:
    has_zeros = any(len(values) and not floats(values).any() for values in _values_in_play(e))
    return has_zeros and e.kind != "crash" and _fails_on_these_values(e)


@CALLING.add("an infinity or a NaN is treated as an error")
def non_finite_is_error(e: Evidence) -> object:
    arrays = [floats(values) for values in _values_in_play(e)]
    if e.kind not in ("error", "crash") or len({len(values) for values in arrays}) != 1:
        return False
    with np.errstate(all="ignore"):
        return not np.isfinite(np.sum(arrays, axis=0)).all() and _fails_on_these_values(e)


@CALLING.add("an array that equals the one before it is not sent again")
def repeat_is_skipped(e: Evidence) -> object:
    before = array_of(e.calls[-2]) if len(e.calls) > 2 else None
    is_repeat = before and e.own and same(before.start, e.own.start)
    return is_repeat and not e.has_deadline and _fails_on_these_values(e)


LATE = Causes[Evidence]()


@LATE.add("a frame that meets a full send buffer is not written correctly", "stream.slow-reader")
def full_buffer(e: Evidence) -> object:
    stalled = replace(e.sketch.control(), stalls=True)
    return e.all(Stalled) and not e.rule_id and e.control_passes and not e.passes(stalled)


@LATE.add("a frame, or the end of it, is never written")
def end_not_written(e: Evidence) -> object:
    is_done_writing = e.status == "ok" or (e.role == "worker" and e.status is None)
    return e.is_cut_short and is_done_writing and not e.control_passes


@LATE.add("a call depends on the length of an earlier one")
def length_is_remembered(e: Evidence) -> object:
    steps = e.sketch.steps
    if len({step.length for step in steps}) < 2 or e.control_passes:
        return False
    control = e.sketch.control()
    return e.passes(replace(control, steps=(steps[-1],) * len(steps)))


@LATE.add("likely: a counter or a buffer overflows as calls add up")
def calls_add_up(e: Evidence) -> object:
    steps = e.sketch.steps
    if len(steps) <= 10 or e.control_passes:
        return False
    return e.passes(replace(e.sketch.control(), steps=steps[-5:]))
