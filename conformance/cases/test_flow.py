"""Tests that written frames arrive despite full buffers and closed connections."""

from conformance.cases.registry import labelled, rule, variants
from conformance.cases.samples import (
    BEYOND_BUFFERS,
    STRAYS,
    check_sends_to_a_stalled_reader,
    start_bad_round,
    start_blocked_write,
)
from conformance.harness.expect import expect_end, expect_frame, expect_release, setup
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.model.case import BOTH, COORDINATOR, WORKER
from conformance.model.violation import CannotRunHere
from conformance.network.buffers import BEYOND_SMALL_BUFFERS
from conformance.scenario.verdicts import SURELY_ARRIVED_BYTES
from conformance.spec.arrays import noise
from conformance.spec.rules import MAX_ELEMENTS


@rule("stream.queued-before-close", BOTH, "recv")
@variants(length=labelled(3, 5000))
def test_frames_queued_before_a_peers_close(world: World, length: int) -> None:
    scripted = ScriptedWorld.join(world, 3)
    frames = [scripted.fresh(length), scripted.fresh(0), scripted.fresh(2)]
    with setup():
        for values in frames:
            scripted.check_recv(values)
    for peer in scripted.peers:
        for values in frames:
            peer.send_frame(values)
        peer.close()
    world.loop.await_idle(0.005)
    for index in range(len(scripted.peers)):
        for values in frames:
            scripted.rank.recv(index).expect_values(values)
    scripted.rank.recv(0).expect_error()


@rule("stream.queued-before-close", COORDINATOR, "while-joining")
def test_a_worker_that_closes_before_the_join_ends(world: World) -> None:
    joining = world.start_coordinator(3)
    early, values = world.scripted_worker(1), noise(3, seed=1)
    early.send_frame(values)
    early.close()
    joining.expect_waiting("for rank 2", seconds=0.01)
    world.scripted_worker(2)
    joining.expect_ok()
    joining.rank.recv(0).expect_values(values)


@rule("stream.queued-before-close", WORKER, "result")
def test_the_coordinator_closes_behind_its_result(world: World) -> None:
    scripted = ScriptedWorld.join(world)
    reduction = scripted.start_allreduce(scripted.inputs(5))
    reduction.deliver_except()
    scripted.peers[0].close()
    reduction.expect_sum()


@rule("stream.queued-before-close", BOTH, "own-close")
def test_close_does_not_cut_off_what_was_sent(world: World) -> None:
    scripted = ScriptedWorld.join(world)
    reader, values = scripted.peers[0], scripted.fresh(200_001)
    reader.stop_reading()
    sending = scripted.rank.send(0, values)
    # The send or the close may block until the peer reads. That is legal, and loses nothing.
    reader.stall(sending.has_replied)
    if sending.reply:
        sending.expect_ok()
        closing = scripted.rank.close()
        world.loop.await_idle(0.05, until=closing.has_replied)
    reader.resume_reading()
    expect_frame(reader, values)
    world.loop.wait(lambda: scripted.rank.pending is None)


@rule("stream.close-over-unread", BOTH)
@variants(
    lengths={"one-frame": [1], "long-frames": [5000, 3, 9000], "beyond-read-ahead": [5000] * 220},
    reads={"": 0, "and-one-read": 1},
)
def test_close_with_frames_unread(world: World, lengths: list[int], reads: int) -> None:
    """A close over unread bytes makes the kernel reset the connection and drop unsent bytes."""
    scripted = ScriptedWorld.join(world, 3)
    index, values = len(scripted.peers) - 1, scripted.fresh(200_001)
    reader, frames = scripted.peers[index], []
    reader.stop_reading()
    for length in [2] * reads + lengths:
        frames.append(scripted.fresh(length))
        reader.send_frame(frames[-1])
        reader.settle(0)
        # Bytes that arrive after the close cause a reset too, and that is not the port's fault.
        if reader.bytes_not_taken() > SURELY_ARRIVED_BYTES:
            break
    with setup():
        for earlier in frames[:reads]:
            scripted.rank.recv(index).expect_values(earlier)
            # This gives a port that reads ahead unread bytes in its own buffer and in the kernel's.
            reader.send_frame(scripted.fresh(2))
        sending = scripted.rank.send(index, values)
        reader.read_slowly_until(sending.has_replied)
        sending.expect_ok()
    closing = scripted.rank.close()
    world.loop.await_idle(0.05, until=closing.has_replied)
    reader.resume_reading()
    expect_frame(reader, values)
    for peer in scripted.peers:
        peer.close()
    closing.wait()


@rule("stream.slow-reader", BOTH, "send")
def test_large_sends_to_a_stalled_reader(world: World) -> None:
    scripted = ScriptedWorld.join(world)
    reader, frames = scripted.peers[0], [scripted.fresh(BEYOND_BUFFERS) for _ in range(2)]
    reader.stop_reading()
    has_blocked = False
    for values in frames:
        sending = scripted.rank.send(0, values)
        reader.stall(sending.has_replied)
        if values is frames[1] and not has_blocked:
            # The first frame has filled the buffers, so `stall` cannot tell whether this send
            # blocks. Give it time to finish.
            world.loop.wait(sending.has_replied, 0.05)
        if not sending.reply:
            has_blocked = True
            reader.resume_reading()
        sending.expect_ok()
    reader.resume_reading()
    for values in frames:
        expect_frame(reader, values, during=sending)


@rule("stream.slow-reader", BOTH, "filled-by")
@variants(length=labelled(301, 2_001, 12_001))
def test_a_short_frame_that_fits_only_in_part(world: World, length: int) -> None:
    """A port's fast path for short frames may assume that one write takes the whole frame."""
    world.keep_buffers_small()
    scripted = ScriptedWorld.join(world)
    # Send twice what the kernel buffers hold, so that a port's own write queue fills too.
    check_sends_to_a_stalled_reader(scripted, [length] * (2 * BEYOND_SMALL_BUFFERS // length))


@rule("stream.slow-reader", BOTH, "allreduce")
def test_a_large_round_with_a_stalled_reader(world: World) -> None:
    scripted = ScriptedWorld.join(world, 3)
    inputs = scripted.inputs(BEYOND_BUFFERS)
    scripted.peers[0].stop_reading()
    reducing = scripted.rank.allreduce(inputs[0])
    if scripted.is_coordinator:
        for peer, values in zip(scripted.peers, inputs[1:], strict=True):
            peer.send_frame(values)
    scripted.peers[0].stall(reducing.has_replied)
    scripted.peers[0].resume_reading()
    reduction = scripted.follow(reducing, inputs)
    if not scripted.is_coordinator:
        reduction.deliver_except()
    reduction.expect_sum()


@rule("stream.write-before-read", COORDINATOR, "largest")
def test_a_worker_that_reads_only_when_it_has_written(world: World) -> None:
    world.keep_buffers_small()
    scripted = ScriptedWorld.join(world)
    reduction = scripted.start_allreduce(scripted.inputs(MAX_ELEMENTS))
    worker = scripted.peers[0]
    worker.stop_reading()
    # A large send buffer would take the whole frame, and hide a coordinator that stops reading.
    worker.shrink_send_buffer()
    reduction.deliver_except()
    # So would the coordinator's receive buffer, which Linux may grow to twice the frame's size.
    worker.await_read(all_but=2**20)
    worker.resume_reading()
    reduction.expect_sum()


@rule("stream.half-close", BOTH)
@variants(verb=labelled("send", "allreduce"))
def test_a_half_closed_peer_is_answered(world: World, verb: str) -> None:
    scripted = ScriptedWorld.join(world)
    inputs = scripted.inputs(3)
    scripted.peers[0].send_frame(scripted.due(inputs)[0])
    scripted.peers[0].half_close()
    world.loop.await_idle(0.01)
    if verb == "send":
        scripted.rank.recv(0).expect_values(scripted.due(inputs)[0])
        scripted.check_send(scripted.fresh(2))
    else:
        scripted.start_allreduce(inputs).expect_sum()


@rule("stream.half-close", COORDINATOR, "before-the-others")
@variants(length=labelled(3, 9001), index={"first": 0, "last": 3})
def test_a_half_closed_worker_while_others_are_due(world: World, length: int, index: int) -> None:
    scripted = ScriptedWorld.join(world, 5)
    reduction = scripted.start_allreduce(scripted.inputs(length))
    leaver = scripted.peers[index]
    leaver.send_frame(reduction.due[index])
    leaver.half_close()
    reduction.call.expect_waiting("for the other workers' frames", seconds=0.01)
    reduction.deliver_except(index)
    reduction.expect_sum()


@rule("stream.close-ends-it", COORDINATOR, "close-of")
@variants(size=labelled(2, 70), has_failed={"unused": False, "failed": True})
def test_close_reaches_every_worker(world: World, size: int, has_failed: bool) -> None:
    scripted = ScriptedWorld.join(world, size)
    if has_failed:
        with setup():
            start_bad_round(scripted, 3, 4, index=0).expect_error()
    scripted.rank.close().wait()
    for peer in scripted.peers:
        expect_end(peer)


@rule("stream.close-ends-it", COORDINATOR, "strays")
def test_close_reaches_connections_that_never_joined(world: World) -> None:
    joining, strays = world.start_coordinator(2), []
    for words, _ in (STRAYS["silent"], STRAYS["short-then-silent"]):
        strays.append(world.connect("scripted stray"))
        strays[-1].write(words, "no rank")
        strays[-1].await_effect(0.002)
    world.late_worker(1)
    if not world.loop.await_idle(0.05, until=joining.has_replied):
        raise CannotRunHere("a silent connection blocks the join")
    joining.rank.close().wait()
    for stray in strays:
        expect_end(stray)


@rule("stream.close-ends-it", BOTH, "close")
def test_close_reaches_every_peer(world: World) -> None:
    scripted = ScriptedWorld.join(world, 4)
    with setup():
        scripted.check_round(2)
    scripted.rank.close().expect_ok()
    for peer in scripted.peers:
        expect_end(peer)


@rule("stream.close-ends-it", BOTH, "blocked-writer")
def test_close_reaches_a_peer_that_is_blocked_in_a_write(world: World) -> None:
    scripted = ScriptedWorld.join(world)
    start_blocked_write(scripted.peers[0], scripted.fresh(BEYOND_BUFFERS))
    closing = scripted.rank.close()
    expect_release(scripted.peers[0])
    closing.wait()
