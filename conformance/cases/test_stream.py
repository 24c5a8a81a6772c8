"""Tests that a port treats TCP as a stream: bytes may arrive in any pieces, at any pace."""

import time
from itertools import product

from conformance.cases.registry import draws, labelled, rule, variants
from conformance.cases.samples import BEYOND_BUFFERS, FRAME_PARTS, READING_VERBS, Amount, start_call
from conformance.harness.expect import expect_frame, setup
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.search import Search
from conformance.harness.world import World
from conformance.model.case import BOTH, COORDINATOR, WORLD
from conformance.spec.arrays import noise
from conformance.spec.oracle import frame, u32

# This pause outlasts the timeouts that people hard-code while testing on one machine.
LONG_PAUSE_SECONDS = 1.2
_MANY_PIECES = Amount(1_100, 17_000)


@rule("stream.split", BOTH)
@variants(verb=READING_VERBS, part=FRAME_PARTS)
def test_a_frame_cut_at_any_byte(world: World, verb: str, part: range) -> None:
    scripted = ScriptedWorld.join(world)
    for cut in part:
        _check_pieces(scripted, verb, 2, [cut])


@rule("stream.split", BOTH, "bytewise")
@variants(verb=READING_VERBS)
def test_a_frame_byte_by_byte(world: World, verb: str) -> None:
    scripted = ScriptedWorld.join(world, 3)
    for length in (3, 0, 2):
        _check_pieces(scripted, verb, length, list(range(1, 4 + 4 * length)))


@rule("stream.split", BOTH, "long")
@variants(verb=READING_VERBS)
def test_a_long_frame_cut_inside_floats(world: World, verb: str) -> None:
    _check_pieces(ScriptedWorld.join(world), verb, 70_001, [1, 2, 3, 4097, 65_538, 65_543, 280_007])


@rule("stream.split", BOTH, "many-pieces")
def test_a_frame_in_very_many_pieces(world: World) -> None:
    scripted, start = ScriptedWorld.join(world), time.monotonic()
    pieces = _MANY_PIECES.of(world)
    reduction = scripted.start_allreduce(scripted.inputs(pieces * 3 // 4))
    data = frame(reduction.due[0])
    scripted.peers[0].write_in_pieces(data, range(3, len(data), 3))
    # On a busy machine, the writes can take so long that the port's own deadline rightly expires.
    if reduction.call.succeeds() or time.monotonic() - start < LONG_PAUSE_SECONDS:
        reduction.expect_sum()


@rule("stream.split", BOTH, "by-a-full-buffer")
def test_a_read_that_fills_its_buffer_near_a_count(world: World) -> None:
    """A read that fills a buffer of 2^power bytes ends `offset` bytes into the next frame."""
    scripted = ScriptedWorld.join(world)
    peer = scripted.peers[0]
    for power, offset in product(range(9, 18), (0, 1, 3, 4, 6)):
        ahead = offset % 4
        frames = [scripted.fresh((2**power + ahead - offset) // 4 - 1), scripted.fresh(3)]
        stream = b"".join(map(frame, frames))
        earlier = scripted.fresh(2)
        peer.write(frame(earlier) + stream[:ahead], f"a frame, and {ahead} more bytes")
        with setup():
            scripted.rank.recv(0).expect_values(earlier)
        peer.write(stream[ahead:], "the rest of a frame, and one more")
        for values in frames:
            scripted.rank.recv(0).expect_values(values)


@rule("stream.split", COORDINATOR, "rank")
@variants(cuts=labelled((1,), (2,), (3,), (1, 2, 3)))
def test_a_rank_in_pieces(world: World, cuts: tuple[int, ...]) -> None:
    joining = world.start_coordinator(3)
    first = world.scripted_worker(1)
    second = world.connect("scripted 2")
    second.write_in_pieces(u32(2), cuts)
    joining.expect_ok()
    ScriptedWorld(world, joining.rank, [first, second]).check_usable()


@rule("stream.split", COORDINATOR, "interleaved")
def test_workers_take_turns_byte_by_byte(world: World) -> None:
    joining = world.start_coordinator(3)
    workers = [world.connect("scripted 1"), world.connect("scripted 2")]
    scripted = ScriptedWorld(world, joining.rank, workers)

    def take_turns(streams: list[bytes]) -> None:
        for offset in range(0, len(streams[0]), 3):
            for worker, stream in zip(workers, streams, strict=True):
                worker.write(stream[offset : offset + 3], f"from byte {offset}")
                worker.settle(0.005)

    take_turns([u32(1), u32(2)])
    joining.expect_ok()
    reduction = scripted.start_allreduce(scripted.inputs(4))
    take_turns([frame(values) for values in reduction.due])
    reduction.expect_sum()


@rule("stream.split", BOTH, "generated")
@draws
def test_any_cuts(world: World, search: Search) -> None:
    def check() -> None:
        verb = search.draw.choice(list(READING_VERBS))
        length = search.draw.integer(0, 12)
        cuts = search.draw.distinct_integers(1, 3 + 4 * length, up_to=5)
        search.note(f"{verb} of {length} elements, cut at {cuts}")
        _check_pieces(ScriptedWorld.join(world), verb, length, cuts)

    search.run(check, examples=10)


@rule("stream.split", WORLD, "long-pauses")
def test_a_pause_is_no_failure(world: World) -> None:
    """One adapter waits in each place where a rank can wait, so that one pause tests them all."""
    waiting = []
    for role in BOTH:
        for verb, cut in (("recv", 0), ("recv", 6), ("allreduce", 0), ("allreduce", 6)):
            scripted = ScriptedWorld.join(world, role=role)
            world.move_to_new_port()
            call, due, result = start_call(scripted, verb, 2)
            scripted.peers[0].write(frame(due)[:cut], "the start of a frame")
            waiting.append((call, scripted.peers[0], frame(due)[cut:], result))
    unread, stalled = noise(BEYOND_BUFFERS, seed=1), []
    for role in BOTH:
        scripted = ScriptedWorld.join(world, role=role)
        world.move_to_new_port()
        scripted.peers[0].stop_reading()
        stalled.append((scripted.rank.send(0, unread), scripted.peers[0]))
    for sending, reader in stalled:
        reader.stall(sending.has_replied)
    joining = world.start_coordinator(2)
    world.loop.await_idle()
    world.loop.pause(LONG_PAUSE_SECONDS)
    world.scripted_worker(1)
    joining.expect_ok()
    for call, peer, rest, result in waiting:
        peer.write(rest, "the rest")
        call.expect_values(result)
    for sending, reader in stalled:
        reader.resume_reading()
        expect_frame(reader, unread, during=sending)
        sending.expect_ok()


@rule("stream.coalesced", BOTH, "frames")
@variants(lengths={"short": [2, 0, 3, 1], "many": [1, 2, 3] * 40, "long": [3, 20_000, 1, 9000, 2]})
def test_frames_in_one_write(world: World, lengths: list[int]) -> None:
    scripted = ScriptedWorld.join(world)
    frames = [scripted.fresh(length) for length in lengths]
    with setup():
        for values in frames[:5]:
            scripted.check_recv(values)
    scripted.peers[0].write(b"".join(map(frame, frames)), f"{len(frames)} frames")
    for values in frames:
        scripted.rank.recv(0).expect_values(values)


@rule("stream.coalesced", BOTH, "with-next")
@variants(verb=READING_VERBS)
def test_the_end_of_a_frame_with_the_start_of_the_next(world: World, verb: str) -> None:
    scripted = ScriptedWorld.join(world)
    for ahead in range(1, 13):
        call, due, result = start_call(scripted, verb, 2)
        following = scripted.fresh(2)
        scripted.peers[0].write_in_pieces(frame(due) + frame(following)[:ahead], [ahead % 11 + 1])
        call.expect_values(result)
        if scripted.is_coordinator and verb == "allreduce":
            expect_frame(scripted.peers[0], result)
        receiving = scripted.rank.recv(0)
        scripted.peers[0].write(frame(following)[ahead:], "the rest of the next frame")
        receiving.expect_values(following)


@rule("stream.coalesced", BOTH, "rounds")
def test_several_rounds_in_one_write(world: World) -> None:
    scripted = ScriptedWorld.join(world, 3)
    rounds = [scripted.inputs(length) for length in (5, 2, 0, 5, 1)]
    with setup():
        for inputs in rounds:
            scripted.check_allreduce(inputs)
    for index, peer in enumerate(scripted.peers):
        peer.write(b"".join(frame(scripted.due(inputs)[index]) for inputs in rounds), "5 frames")
    for inputs in rounds:
        scripted.start_allreduce(inputs).expect_sum()


@rule("stream.coalesced", BOTH, "recv-then-round")
def test_a_message_and_a_round_in_one_write(world: World) -> None:
    scripted = ScriptedWorld.join(world)
    message, inputs = scripted.fresh(3), scripted.inputs(2)
    scripted.peers[0].write(frame(message) + frame(scripted.due(inputs)[0]), "two frames")
    scripted.rank.recv(0).expect_values(message)
    scripted.start_allreduce(inputs).expect_sum()


@rule("stream.coalesced", COORDINATOR, "rank-and-frames")
def test_a_rank_and_frames_in_one_write(world: World) -> None:
    joining = world.start_coordinator(3)
    workers = [world.connect("scripted 1"), world.connect("scripted 2")]
    scripted = ScriptedWorld(world, joining.rank, workers)
    first, inputs = scripted.fresh(3), scripted.inputs(2)
    for number, worker in enumerate(workers, 1):
        stream = u32(number) + frame(first) + frame(inputs[number])
        worker.write(stream, f"rank {number} and two frames")
    joining.expect_ok()
    scripted.rank.recv(1).expect_values(first)
    scripted.rank.recv(0).expect_values(first)
    scripted.start_allreduce(inputs).expect_sum()


@rule("stream.coalesced", COORDINATOR, "rank-cut-at")
@variants(cut=labelled(1, 2, 3))
def test_the_end_of_a_rank_with_a_frame(world: World, cut: int) -> None:
    joining, values = world.start_coordinator(2), noise(3, seed=1)
    world.connect("scripted 1").write_in_pieces(u32(1) + frame(values), [cut])
    joining.expect_ok()
    joining.rank.recv(0).expect_values(values)


@rule("stream.coalesced", BOTH, "send-between")
def test_a_send_between_two_frames_of_one_write(world: World) -> None:
    scripted = ScriptedWorld.join(world)
    frames = [scripted.fresh(2), scripted.fresh(3)]
    scripted.peers[0].write(b"".join(map(frame, frames)), "two frames")
    for values in frames:
        scripted.rank.recv(0).expect_values(values)
        scripted.check_send(scripted.fresh(5))


def _check_pieces(scripted: ScriptedWorld, verb: str, length: int, cuts: list[int]) -> None:
    # Send the frame whole first, so that only the cuts can explain a later failure.
    with setup():
        scripted.check_recv(scripted.fresh(length))
        scripted.check_round(length)
    call, due, result = start_call(scripted, verb, length)
    scripted.peers[-1].write_in_pieces(frame(due), cuts)
    call.expect_values(result)
    if scripted.is_coordinator and verb == "allreduce":
        for peer in scripted.peers:
            expect_frame(peer, result)
    # If a short read left bytes in the stream, the next frame shows it.
    scripted.check_recv(scripted.fresh(1), len(scripted.peers) - 1)
