"""Tests long waits inside a call, which may fail at the port's own deadline, but only cleanly."""

import time

from conformance.cases.holding import hold, outlasts_hold
from conformance.cases.registry import holds, labelled, rule, uses_up_process, variants
from conformance.cases.samples import READING_VERBS
from conformance.harness.expect import (
    expect_at_most,
    expect_frame,
    expect_no_whole_frame,
    expect_silence,
    setup,
)
from conformance.harness.rank import AdapterCall
from conformance.harness.scripted_world import Reduction, ScriptedWorld
from conformance.harness.world import World
from conformance.model.case import BOTH, COORDINATOR, WORKER
from conformance.model.events import Held, Place
from conformance.model.violation import Check
from conformance.network.buffers import BEYOND_SMALL_BUFFERS
from conformance.scenario.model import PROPER_DEADLINE
from conformance.spec.arrays import Bits, same
from conformance.spec.oracle import frame, rank_order_sum, u32

# A `Cut` holds a frame's length, the byte at which the peer pauses, and that place's name.
Cut = tuple[int, int, Place]
CUTS: dict[str, Cut] = {
    "in-count": (9, 1, Place.IN_COUNT),
    "in-values": (9, 10, Place.IN_VALUES),
    "in-long-values": (70_001, 140_002, Place.IN_VALUES),
}
# Some timers fire a little early.
_EARLY_SECONDS = 0.1
_UNREAD_FRAMES = 3


@rule("stream.split", BOTH, "held")
@variants(verb=READING_VERBS, where=CUTS)
@rule("time.long-wait", BOTH, where=(9, 0, Place.BEFORE_FRAME))
@variants(verb=READING_VERBS)
@holds
def test_a_long_pause_before_or_inside_a_frame(world: World, verb: str, where: Cut) -> None:
    length, cut, place = where
    scripted = ScriptedWorld.join(world, 4)
    index, inputs = _middle(scripted), scripted.inputs(length)
    peer = scripted.peers[index]
    # Put zeros at the cut. A port that loses its place in the stream reads them as a count of 0,
    # and so fails at once instead of hanging.
    for values in inputs:
        values[max(0, cut // 4 - 1) :][:4] = 0
    due, reduction = scripted.due(inputs)[index], None
    if verb == "recv":
        call = scripted.rank.recv(index)
    else:
        reduction = scripted.start_allreduce(inputs)
        reduction.deliver_except(index)
        call = reduction.call
    peer.write(frame(due)[:cut], "the start of a frame")
    peer.settle()
    is_waiting = outlasts_hold(world, call, place)
    if reduction and not is_waiting:
        _expect_clean_round_failure(reduction)
    peer.write(frame(due)[cut:], "the rest" if cut else None)
    if is_waiting:
        if reduction:
            reduction.expect_sum()
        else:
            call.expect_values(due)
        scripted.check_usable()
    elif reduction:
        _expect_no_stale_round(reduction)
    else:
        scripted.expect_silence()
        peer.send_frame(scripted.fresh(length))
        receiving = scripted.rank.recv(index)
        if receiving.succeeds():
            receiving.expect_values(due)


@rule("time.long-wait", COORDINATOR, "join")
@holds
def test_a_worker_that_is_long_in_coming(world: World) -> None:
    joining = world.start_coordinator(4)
    early, values = [world.scripted_worker(1), world.scripted_worker(3)], world.fresh(3)
    early[0].send_frame(values)
    if outlasts_hold(world, joining, Place.NO_WORKER):
        peers = [early[0], world.scripted_worker(2), early[1]]
        joining.expect_ok()
        joining.rank.recv(0).expect_values(values)
        ScriptedWorld(world, joining.rank, peers).check_usable()
    for peer in early:
        expect_silence(peer)


@rule("stream.split", COORDINATOR, "held")
@variants(cut={"before-rank": 0, "in-rank": 1})
@holds
def test_a_long_pause_inside_a_rank(world: World, cut: int) -> None:
    joining = world.start_coordinator(3)
    first, second = world.scripted_worker(1), world.connect("scripted 2")
    second.write(u32(2)[:cut], "the start of rank 2")
    if not outlasts_hold(world, joining, Place.IN_RANK if cut else Place.BEFORE_RANK):
        return
    expect_silence(second)
    # The coordinator may drop a connection whose rank is overdue.
    if second.ended:
        second = world.scripted_worker(2)
    else:
        second.write(u32(2)[cut:], "the rest of rank 2")
    joining.expect_ok()
    ScriptedWorld(world, joining.rank, [first, second]).check_usable()


@rule("join.nobody-listening", WORKER, "held")
@holds
def test_a_worker_that_runs_out_of_retries(world: World) -> None:
    joining = world.start_worker(1, 2)
    if not world.loop.await_idle(until=joining.has_replied):
        hold(world, joining.rank, Place.NO_LISTENER)
    if joining.reply:
        joining.expect_error()
    ScriptedWorld.join(world.again())


@rule("stream.slow-reader", BOTH, "held-send")
@holds
def test_sends_to_a_reader_that_is_long_in_coming(world: World) -> None:
    world.keep_buffers_small()
    scripted = ScriptedWorld.join(world)
    reader, frames = scripted.peers[0], []
    reader.stop_reading()
    for _ in range(_UNREAD_FRAMES):
        frames.append(scripted.fresh(BEYOND_SMALL_BUFFERS))
        sending = scripted.rank.send(0, frames[-1])
        reader.stall(sending.has_replied)
        if not sending.reply:
            break
        sending.expect_ok()
    hold(world, scripted.rank, Place.READER)
    has_failed = sending.reply and not sending.succeeds()
    reader.resume_reading()
    if has_failed:
        _expect_clean_stream_after_failed_send(scripted, frames)
        return
    for values in frames:
        expect_frame(reader, values, during=sending)
    sending.expect_ok()
    scripted.check_usable()


@rule("stream.slow-reader", BOTH, "held-allreduce")
@holds
def test_a_round_with_a_reader_that_is_long_in_coming(world: World) -> None:
    world.keep_buffers_small()
    scripted = ScriptedWorld.join(world, 4)
    inputs, reader = scripted.inputs(BEYOND_SMALL_BUFFERS), scripted.peers[_middle(scripted)]
    reader.stop_reading()
    reducing = scripted.rank.allreduce(inputs[0])
    if scripted.is_coordinator:
        scripted.follow(reducing, inputs).deliver_except()
    reader.stall(reducing.has_replied)
    if reducing.reply:
        reducing.expect_ok()
    hold(world, scripted.rank, Place.READER)
    has_failed = reducing.reply and not reducing.succeeds()
    reader.resume_reading()
    if has_failed:
        scripted.rank.expect_buffer_unchanged(inputs[0])
        scripted.shut_down()
        for peer in scripted.peers:
            expect_at_most(
                peer, frame(rank_order_sum(inputs) if scripted.is_coordinator else inputs[0])
            )
        return
    reduction = scripted.follow(reducing, inputs)
    if not scripted.is_coordinator:
        reduction.deliver_except()
    reduction.expect_sum()
    scripted.check_usable()


@rule("stream.queued-before-close", BOTH, "held-close")
@holds
def test_a_close_with_a_reader_that_is_long_in_coming(world: World) -> None:
    world.keep_buffers_small()
    scripted = ScriptedWorld.join(world)
    reader, values = scripted.peers[0], scripted.fresh(BEYOND_SMALL_BUFFERS)
    reader.stop_reading()
    sending = scripted.rank.send(0, values)
    reader.read_slowly_until(sending.has_replied)
    with setup():
        sending.expect_ok()
    closing = scripted.rank.close()
    hold(world, scripted.rank, Place.CLOSE)
    has_failed = closing.reply and not closing.succeeds()
    reader.resume_reading()
    if has_failed:
        scripted.shut_down()
        expect_at_most(reader, frame(values))
    else:
        expect_frame(reader, values)
        reader.close()
        closing.wait()


@rule("deadline.default", BOTH)
@variants(verb=labelled("allreduce", "send"))
@holds
@uses_up_process
def test_a_call_is_patient_by_default(world: World, verb: str) -> None:
    world.keep_buffers_small()
    scripted = ScriptedWorld.join(world)
    if verb == "allreduce":
        _expect_patience(world, scripted.rank.allreduce(scripted.fresh(3)), Place.BEFORE_FRAME)
    else:
        scripted.peers[0].stop_reading()
        sending = scripted.rank.send(0, scripted.fresh(BEYOND_SMALL_BUFFERS))
        _expect_patience(world, sending, Place.READER)


@rule("deadline.default", COORDINATOR, "join")
@holds
@uses_up_process
def test_a_join_is_patient_by_default(world: World) -> None:
    joining = world.start_coordinator(3)
    world.scripted_worker(1)
    _expect_patience(world, joining, Place.NO_WORKER)


def _middle(scripted: ScriptedWorld) -> int:
    return len(scripted.peers) // 2


def _expect_clean_round_failure(failed: Reduction) -> None:
    scripted = failed.scripted
    scripted.rank.expect_buffer_unchanged(failed.inputs[0])
    for peer in scripted.peers:
        expect_no_whole_frame(peer)
        expect_at_most(peer, frame(failed.total) if scripted.is_coordinator else b"")


def _expect_no_stale_round(failed: Reduction) -> None:
    """Check that the next round fails or is right. A coordinator may retry with the old frames."""
    scripted = failed.scripted
    inputs = scripted.inputs(len(failed.total))
    reducing = scripted.rank.allreduce(inputs[0])
    for peer, values in zip(scripted.peers, scripted.due(inputs), strict=True):
        peer.send_frame(values)
    if reducing.succeeds():
        second_try = rank_order_sum([inputs[0], *failed.inputs[1:]])
        if not (scripted.is_coordinator and same(second_try, reducing.values())):
            reducing.expect_values(rank_order_sum(inputs))


def _expect_clean_stream_after_failed_send(scripted: ScriptedWorld, frames: list[Bits]) -> None:
    """Check that a later send succeeds only if the failed frame went out whole or not at all."""
    reader, later = scripted.peers[0], scripted.fresh(3)
    if not scripted.rank.send(0, later).succeeds():
        scripted.shut_down()
        expect_at_most(reader, b"".join(map(frame, frames)))
        return
    for values in frames[:-1]:
        expect_frame(reader, values)
    reader.loop.wait(lambda: reader.decoder.header is not None or reader.ended)
    if reader.decoder.header != len(later):
        expect_frame(reader, frames[-1])
    expect_frame(reader, later)


def _expect_patience(world: World, call: AdapterCall, place: Place) -> None:
    """Check that the call does not fail before the shortest legal default deadline."""
    world.loop.pause(PROPER_DEADLINE, until=call.has_replied)
    # A slow machine can only make the error seem later.
    took = time.monotonic() - call.request.time
    if took < PROPER_DEADLINE - _EARLY_SECONDS and not call.succeeds():
        world.recorder.add(Held(call.rank.name, round(took, 1), place))
        expected = f"`{call.verb}` to wait for {PROPER_DEADLINE} s"
        call.fail(Check.PATIENCE, "error", expected, f"it failed after {took:.1f} s")
