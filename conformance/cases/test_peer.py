"""Tests peer indices, and the rank and world size that a port reports."""

from conformance.cases.registry import labelled, rule, variants
from conformance.cases.samples import CONNECT_ORDERS, expect_info
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.model.case import BOTH, COORDINATOR, WORKER
from conformance.model.violation import Check
from conformance.spec.oracle import frame

# 0 and 1 are offsets from the number of peers. 256 and 65536 become index 0 if cut to 8 or 16 bits.
BAD_INDICES = {"first-beyond": 0, "second-beyond": 1, "256": 256, "65536": 65536, "max": 2**31 - 1}


@rule("peer.index-follows-rank", COORDINATOR, "connect")
@variants(order=CONNECT_ORDERS)
def test_index_follows_rank(world: World, order: tuple[int, ...]) -> None:
    _check_every_index(ScriptedWorld.join(world, len(order) + 1, order=order))


@rule("peer.index-follows-rank", COORDINATOR, "announce-later")
def test_the_first_to_connect_announces_last(world: World) -> None:
    joining = world.start_coordinator(3)
    early = world.connect("scripted 2")
    late = world.scripted_worker(1)
    late.settle(0.02)
    early.announce(2)
    joining.expect_ok()
    _check_every_index(ScriptedWorld(world, joining.rank, [late, early]))


@rule("peer.index-follows-rank", WORKER, "rank")
@variants(number=labelled(1, 2, 7))
def test_a_workers_one_peer_is_index_zero(world: World, number: int) -> None:
    _check_every_index(ScriptedWorld.join(world, 8, number=number))


@rule("peer.index-in-range", BOTH)
@variants(verb=labelled("send", "recv"), index=BAD_INDICES)
def test_a_bad_index_is_refused_and_harmless(world: World, verb: str, index: int) -> None:
    scripted = ScriptedWorld.join(world, 4, number=2)
    if index < 2:
        index += len(scripted.peers)
    first, queued = scripted.fresh(1), [scripted.fresh(2) for _ in scripted.peers]
    for peer, values in zip(scripted.peers, queued, strict=True):
        peer.write(frame(first) + frame(values), "two frames")
    # A port that reads ahead now holds the second frame, and must not lose it.
    for good_index in range(len(scripted.peers)):
        scripted.rank.recv(good_index).expect_values(first)
    call = (
        scripted.rank.send(index, scripted.fresh(1))
        if verb == "send"
        else scripted.rank.recv(index)
    )
    call.expect_error()
    scripted.rank.send(index, scripted.fresh(0)).expect_error()
    scripted.expect_silence()
    for good_index, values in enumerate(queued):
        scripted.rank.recv(good_index).expect_values(values)
    scripted.check_usable()


@rule("peer.index-in-range", COORDINATOR, "world-of-one")
def test_a_world_of_one_has_no_peers(world: World) -> None:
    scripted = ScriptedWorld.join(world, 1)
    scripted.rank.send(0, scripted.fresh(1)).expect_error()
    scripted.rank.recv(0).expect_error()
    scripted.check_round(2)


@rule("peer.independent", COORDINATOR, "queued-elsewhere")
def test_recv_leaves_other_peers_frames_alone(world: World) -> None:
    scripted = ScriptedWorld.join(world, 4)
    queued = {index: [scripted.fresh(3), scripted.fresh(2)] for index in (0, 2)}
    for index, frames in queued.items():
        for values in frames:
            scripted.peers[index].send_frame(values)
    receiving = scripted.rank.recv(1)
    receiving.expect_waiting("for the frame of scripted 2", seconds=0.01)
    values = scripted.fresh(4)
    scripted.peers[1].send_frame(values)
    receiving.expect_values(values)
    for turn in (0, 1):
        for index in (2, 0):
            scripted.rank.recv(index).expect_values(queued[index][turn])


@rule("peer.independent", COORDINATOR, "half-a-frame-elsewhere")
def test_a_stalled_peer_delays_no_other(world: World) -> None:
    scripted = ScriptedWorld.join(world, 3)
    stalled = scripted.fresh(3)
    scripted.peers[0].write(frame(stalled)[:9], "the start of a frame")
    scripted.check_recv(scripted.fresh(2), 1)
    scripted.check_send(scripted.fresh(2), 1)
    scripted.peers[0].write(frame(stalled)[9:], "the rest")
    scripted.rank.recv(0).expect_values(stalled)


@rule("info.rank", COORDINATOR, "zero")
def test_coordinator_is_rank_zero(world: World) -> None:
    expect_info(ScriptedWorld.join(world, 3).rank, Check.OWN_RANK, {"0"})


@rule("info.rank", WORKER)
@variants(number=labelled(1, 2, 258))
def test_worker_knows_its_rank(world: World, number: int) -> None:
    scripted = ScriptedWorld.join(world, 300, number=number)
    expect_info(scripted.rank, Check.OWN_RANK, {str(number)})
    scripted.check_usable()
    expect_info(scripted.rank, Check.OWN_RANK, {str(number)})


@rule("info.world-size", COORDINATOR)
@variants(size=labelled(1, 2, 3, 9))
def test_coordinator_knows_the_world_size(world: World, size: int) -> None:
    scripted = ScriptedWorld.join(world, size)
    expect_info(scripted.rank, Check.WORLD_SIZE, {str(size)})
    scripted.check_usable()
    expect_info(scripted.rank, Check.WORLD_SIZE, {str(size)})


@rule("info.world-size", WORKER)
@variants(size=labelled(2, 7))
def test_worker_gives_a_legal_world_size(world: World, size: int) -> None:
    scripted = ScriptedWorld.join(world, size, number=size // 2)
    expect_info(scripted.rank, Check.WORLD_SIZE, {str(size), "?", "2"})


@rule("info.worker-world-size", WORKER)
@variants(place={"5": (5, 3), "3": (3, 1), "300": (300, 258)})
def test_worker_does_not_guess_the_world_size(world: World, place: tuple[int, int]) -> None:
    size, number = place
    scripted = ScriptedWorld.join(world, size, number=number)
    expect_info(scripted.rank, Check.WORLD_SIZE, {str(size), "?"})


def _check_every_index(scripted: ScriptedWorld) -> None:
    for index in range(len(scripted.peers)):
        scripted.check_send(scripted.fresh(2), index)
    frames = [scripted.fresh(3) for _ in scripted.peers]
    for peer, values in zip(scripted.peers, frames, strict=True):
        peer.send_frame(values)
    for index in reversed(range(len(frames))):
        scripted.rank.recv(index).expect_values(frames[index])
