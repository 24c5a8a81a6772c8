"""Causes in what a call does: which peer it reaches, and which frames it exchanges."""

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

_COMPARED_ELEMENTS = 64


def _send_by_rank(world: World) -> None:
    """Pass only if the coordinator's send to peer index 1 reaches rank 1, which is index 0."""
    scripted = ScriptedWorld.join(world)
    values = scripted.fresh(3)
    scripted.rank.send(1, values).expect_ok()
    expect_frame(scripted.peers[0], values)


def _other_peer_reached(evidence: Evidence) -> int | None:
    """Return the index of the wrong peer that the last call wrote to or read from, if any."""
    arrays, own = evidence.violation.arrays, evidence.own_array
    for index, peer in evidence.peers.items():
        if evidence.peer_index in (None, index):
            continue
        if evidence.stream and evidence.stream.peer == peer.lane and own and own.length:
            if evidence.stream.received[4:].startswith(frame(own.start[:_COMPARED_ELEMENTS])[4:]):
                return index
        elif (
            arrays
            and len(arrays.seen)
            and any(same(sent.values, arrays.seen) for sent in peer.frames)
        ):
            return index
    return None


def _values_in_play(evidence: Evidence) -> list[Bits]:
    received = [sent.values for sent in evidence.due.values() if sent]
    return [*received, evidence.own_array.start] if evidence.own_array else received


def _fails_on_these_values(evidence: Evidence) -> bool:
    """True if the call did not complete with the case's values, but passes with ordinary ones."""
    if (
        evidence.verb not in CALLS
        or evidence.violation.arrays
        or evidence.check is Check.ERROR
        or not evidence.length
    ):
        return False
    is_simple = not (
        evidence.has_failed_before or any(connection.hung_up for connection in evidence.connections)
    )
    return is_simple and evidence.passes(evidence.sketch)


@CALLING.add("a peer index out of range is not refused", "peer.index-in-range")
def bad_index(evidence: Evidence) -> object:
    return evidence.calls and evidence.names_no_peer(evidence.calls[-1]) and evidence.is_not_refused


@CALLING.add("a bad peer index leaves the transport unusable", "peer.index-in-range")
def bad_index_breaks(evidence: Evidence) -> object:
    follows_bad_index = (
        any(map(evidence.names_no_peer, evidence.calls[:-1])) and not evidence.violation.example
    )
    return follows_bad_index and evidence.control_passes


@CALLING.add("a peer index is taken for the peer's rank", "peer.index-follows-rank")
def index_is_rank(evidence: Evidence) -> object:
    if evidence.role != "coordinator" or evidence.peer_index is None:
        return False
    plain = Sketch.plain(evidence.role, "send")
    return not evidence.passes(plain) and evidence.survives(_send_by_rank)


@CALLING.add("recv takes a frame from another peer that has one ready", "peer.independent")
def recv_from_anyone(evidence: Evidence) -> object:
    others_wait = any(
        peer.frames for index, peer in evidence.peers.items() if index != evidence.peer_index
    )
    reached = _other_peer_reached(evidence)
    took_another_frame = (evidence.returned_early and others_wait) or reached is not None
    return evidence.verb == "recv" and took_another_frame and evidence.passes(evidence.sketch)


@CALLING.add("peers are indexed in the order of connecting", "peer.index-follows-rank")
def indexed_by_connecting(evidence: Evidence) -> object:
    reached = _other_peer_reached(evidence)
    if reached is None or list(evidence.peers).index(reached) != evidence.peer_index:
        return False
    return evidence.control_passes


@CALLING.add("a peer index reaches the wrong rank", "peer.index-follows-rank")
def wrong_peer(evidence: Evidence) -> object:
    return _other_peer_reached(evidence) is not None


@CALLING.add("a call on one peer is disturbed by another peer's bytes", "peer.independent")
def peers_interfere(evidence: Evidence) -> object:
    if evidence.verb not in ("send", "recv") or evidence.check is Check.ERROR:
        return False
    others = [
        sent
        for index, peer in evidence.peers.items()
        if index != evidence.peer_index
        for sent in peer.frames
    ]
    has_backlog = (
        any(not sent.is_complete for sent in others) or evidence.rule_id == "peer.independent"
    )
    return others and has_backlog and evidence.control_passes


def _fails_only_if_empty(evidence: Evidence) -> bool:
    if (
        evidence.verb not in CALLS
        or evidence.length
        or evidence.check is Check.ERROR
        or not evidence.history
    ):
        return False
    control = evidence.sketch.control()
    return not evidence.passes(control.alone()) and evidence.passes(control.alone(length=3))


@CALLING.add("an empty array {fate}", "frame.empty")
def empty_frame(evidence: Evidence) -> object:
    fate = "is an error" if evidence.kind == "error" else "is not treated as a frame"
    return evidence.verb not in ROUNDS and _fails_only_if_empty(evidence) and {"fate": fate}


@CALLING.add("an empty all-reduce {fate}", "allreduce.empty")
def empty_round(evidence: Evidence) -> object:
    fate = "is an error" if evidence.kind == "error" else "does not exchange its frames"
    return _fails_only_if_empty(evidence) and {"fate": fate}


@CALLING.add("the sum is not sent to every worker", "allreduce.star")
def sum_not_sent(evidence: Evidence) -> object:
    is_missing = evidence.check is Check.FRAME and evidence.stream and not evidence.stream.received
    is_done = evidence.role == "coordinator" and evidence.verb in ROUNDS and evidence.status == "ok"
    # If a reader has stalled, the sum may only be delayed.
    return is_missing and is_done and not evidence.all(Stalled)


@CALLING.add("a frame is written twice", "frame.no-extra-bytes")
def frame_written_twice(evidence: Evidence) -> object:
    if not (evidence.stream and evidence.check is Check.SILENCE):
        return False
    extra = Frame(evidence.stream.received)
    is_a_frame = extra.header == evidence.length > 0 and len(extra.raw) > 4
    return is_a_frame and evidence.status == "ok" and evidence.last_verb != "close"


@CALLING.add("other bytes are written after a frame", "frame.no-extra-bytes")
def bytes_after_frame(evidence: Evidence) -> object:
    # After an empty frame, the extra bytes could also be the rest of a count that is too wide.
    is_extra = (
        evidence.check is Check.SILENCE and evidence.status == "ok" and evidence.last_verb in CALLS
    )
    return is_extra and (
        evidence.length or evidence.passes(Sketch.plain(evidence.role, evidence.verb))
    )


@CALLING.add("an array of zeros is not sent or read like any other", "frame.any-length")
def zeros_are_special(evidence: Evidence) -> object:
    has_zeros = any(
        len(values) and not floats(values).any() for values in _values_in_play(evidence)
    )
    return has_zeros and evidence.kind != "crash" and _fails_on_these_values(evidence)


@CALLING.add("an infinity or a NaN is treated as an error")
def non_finite_is_error(evidence: Evidence) -> object:
    arrays = [floats(values) for values in _values_in_play(evidence)]
    if evidence.kind not in ("error", "crash") or len({len(values) for values in arrays}) != 1:
        return False
    with np.errstate(all="ignore"):
        return not np.isfinite(np.sum(arrays, axis=0)).all() and _fails_on_these_values(evidence)


@CALLING.add("an array that equals the one before it is not sent again")
def repeat_is_skipped(evidence: Evidence) -> object:
    before = array_of(evidence.calls[-2]) if len(evidence.calls) > 2 else None
    is_repeat = before and evidence.own_array and same(before.start, evidence.own_array.start)
    return is_repeat and not evidence.has_deadline and _fails_on_these_values(evidence)


# These causes are vague, so they are tried after all the others.
LAST_RESORT = Causes[Evidence]()


@LAST_RESORT.add(
    "a frame that meets a full send buffer is not written correctly", "stream.slow-reader"
)
def full_buffer(evidence: Evidence) -> object:
    stalled = replace(evidence.sketch.control(), stalls=True)
    return (
        evidence.all(Stalled)
        and not evidence.rule_id
        and evidence.control_passes
        and not evidence.passes(stalled)
    )


@LAST_RESORT.add("a frame, or the end of it, is never written")
def end_not_written(evidence: Evidence) -> object:
    is_done_writing = evidence.status == "ok" or (
        evidence.role == "worker" and evidence.status is None
    )
    return evidence.is_cut_short and is_done_writing and not evidence.control_passes


@LAST_RESORT.add("a call depends on the length of an earlier one")
def length_is_remembered(evidence: Evidence) -> object:
    steps = evidence.sketch.steps
    if len({step.length for step in steps}) < 2 or evidence.control_passes:
        return False
    control = evidence.sketch.control()
    return evidence.passes(replace(control, steps=(steps[-1],) * len(steps)))


@LAST_RESORT.add("likely: a counter or a buffer overflows as calls add up")
def calls_add_up(evidence: Evidence) -> object:
    steps = evidence.sketch.steps
    if len(steps) <= 10 or evidence.control_passes:
        return False
    return evidence.passes(replace(evidence.sketch.control(), steps=steps[-5:]))
