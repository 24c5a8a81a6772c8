"""Tests the join: how a worker announces its rank, and how the coordinator checks it."""

from collections.abc import Sequence

from conformance.cases.registry import labelled, rule, variants
from conformance.cases.samples import ENDINGS, STRAYS, Ending
from conformance.harness.expect import expect_announcement, expect_end, setup
from conformance.harness.rank import AdapterCall
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.model.case import COORDINATOR, WORKER
from conformance.model.violation import Check
from conformance.network.peer import ScriptedPeer
from conformance.spec.arrays import bits, same, show
from conformance.spec.oracle import u32

# In a world of 2, rank 4 is the lowest that is far out of range. Most of the others become a valid
# rank if cut to 8, 16, 24 or 31 bits, or read in the other byte order.
FAR_RANKS = {
    f"{rank:08x}": rank
    for rank in (4, 9, 0x101, 0x10001, 0x1000000, 0x1000001, 0x7FFFFFFF, 0x80000001, 2**32 - 1)
}


@rule("join.rank-little-endian", WORKER)
@variants(number=labelled(1, 2, 127, 128, 255, 256, 258, 299))
def test_worker_announces_its_rank(world: World, number: int) -> None:
    scripted = ScriptedWorld.check_join(world, size=number + 1)
    with setup():
        scripted.check_send(scripted.fresh(1))
    world.expect_no_connection("no second connection")


@rule("join.rank-little-endian", WORKER)
@variants(
    # Each entry is the worker's rank, and the world size that it is told.
    place={
        **{f"beyond-range-{number}": (number, number + 1) for number in (0x010203, 0x01020304)},
        **{f"beyond-its-world-{number}": (number, 3) for number in (3, 5)},
    }
)
def test_a_rank_out_of_range_is_announced_or_refused(world: World, place: tuple[int, int]) -> None:
    """A rank that is wrapped or clamped into range would take another worker's place."""
    number, size = place
    world.listen()
    joining = world.start_worker(number, size)
    if joining.succeeds():
        expect_announcement(world.accepted(), number)
    else:
        ScriptedWorld.join(world.again())


@rule("join.rank-little-endian", COORDINATOR, "read")
def test_coordinator_reads_a_rank(world: World) -> None:
    ScriptedWorld.check_join(world)


@rule("join.no-answer", COORDINATOR, "silent")
def test_coordinator_says_nothing(world: World) -> None:
    scripted = ScriptedWorld.check_join(world, 3)
    scripted.check_recv(scripted.fresh(1))
    world.loop.await_idle(0.02)
    scripted.expect_silence()


@rule("join.no-answer", WORKER, "first-frame")
def test_worker_takes_the_first_bytes_for_a_frame(world: World) -> None:
    scripted = ScriptedWorld.check_join(world)
    scripted.check_recv(scripted.fresh(3))


@rule("join.waits-for-all", COORDINATOR)
@variants(size=labelled(2, 3, 5), order={"ascending": 1, "descending": -1})
def test_coordinator_waits_for_the_last_rank(world: World, size: int, order: int) -> None:
    joining = world.start_coordinator(size)
    *early, last = range(1, size)[::order]
    for number in early:
        world.scripted_worker(number).settle(0.01)
    joining.expect_waiting(f"for rank {last}", seconds=0.01)
    latecomer = world.connect(f"scripted {last}")
    joining.expect_waiting(f"for the rank of {latecomer.name}", seconds=0.01)
    latecomer.announce(last)
    joining.expect_ok()


@rule("join.world-size-positive", COORDINATOR, "zero")
def test_world_size_zero(world: World) -> None:
    world.start_coordinator(0).expect_error()
    ScriptedWorld.join(world.again())


@rule("join.worker-rank-positive", WORKER, "zero")
def test_worker_rank_zero(world: World) -> None:
    world.listen()
    world.start_worker(0, 2).expect_error()
    world.expect_no_connection("no connection from rank 0")
    ScriptedWorld.join(world.again())


@rule("join.rank-in-range", COORDINATOR)
@variants(
    beyond={"zero": None, "world-size": 0, "one-more": 1},
    # Each entry is the world size, and how many valid ranks come first.
    place={
        "only": (2, 0),
        "first": (4, 0),
        "middle": (4, 1),
        "last": (4, 2),
        "of-17": (17, 15),
        "of-257": (257, 255),
    },
)
def test_coordinator_rejects_a_rank_outside_its_world(
    world: World, beyond: int | None, place: tuple[int, int]
) -> None:
    size, earlier = place
    bad_rank = 0 if beyond is None else size + beyond
    joining = world.start_coordinator(size)
    for number in range(1, earlier + 1):
        world.scripted_worker(number).settle(0.005)
    offender = world.connect(f"scripted {bad_rank}")
    joining.expect_waiting("for a rank")
    offender.announce(bad_rank)
    # A coordinator may accept every connection before it reads any rank.
    for number in range(earlier + 1, size - 1):
        world.late_worker(number)
    joining.expect_error()


@rule("join.rank-in-range", COORDINATOR)
@variants(
    bad_rank={"zero": 0, "world-size": 2},
    stream={"in-pieces": (b"", [1, 3]), "with-a-frame": (u32(0), [])},
)
def test_a_rank_is_checked_however_it_comes(
    world: World, bad_rank: int, stream: tuple[bytes, list[int]]
) -> None:
    following, cuts = stream
    joining, offender = _joining_with_a_stray(world)
    offender.write_in_pieces(u32(bad_rank) + following, cuts)
    joining.expect_error()


@rule("join.bad-announcement", COORDINATOR, "rank")
@variants(rank=FAR_RANKS)
def test_a_far_rank_takes_no_slot(world: World, rank: int) -> None:
    joining, stray = _joining_with_a_stray(world)
    stray.announce(rank)
    _expect_no_slot_taken(world, joining, stray)


@rule("join.bad-announcement", COORDINATOR)
@variants(end=ENDINGS, length={f"after-{length}": length for length in range(4)})
def test_part_of_a_rank_takes_no_slot(world: World, end: Ending, length: int) -> None:
    joining, stray = _joining_with_a_stray(world)
    stray.write(u32(1)[:length], "part of rank 1")
    stray.settle()
    end(stray)
    _expect_no_slot_taken(world, joining, stray)


@rule("join.bad-announcement", COORDINATOR, "overtaken")
def test_a_stray_that_ends_after_a_worker_has_joined_takes_no_slot(world: World) -> None:
    joining, stray = _joining_with_a_stray(world, size=3)
    first = world.late_worker(1)
    world.loop.await_idle(0.005, until=joining.has_replied)
    stray.close()
    _expect_no_slot_taken(world, joining, stray, [first])


@rule("join.nobody-listening", WORKER, "refused")
def test_worker_without_a_coordinator(world: World) -> None:
    joining = world.start_worker(1, 2)
    # A worker may keep retrying, so no reply is a pass too.
    if world.loop.await_idle(0.3, until=joining.has_replied):
        joining.expect_error()
    ScriptedWorld.join(world.again())


@rule("join.nobody-listening", WORKER, "late-coordinator")
def test_worker_that_retries_joins_properly(world: World) -> None:
    joining = world.start_worker(2, 3)
    world.loop.await_idle(0.03, until=joining.has_replied)
    world.listen()
    if world.loop.await_idle(0.5, until=joining.has_replied) and joining.succeeds():
        coordinator = world.accepted()
        expect_announcement(coordinator, 2)
        ScriptedWorld(world, joining.rank, [coordinator]).check_usable()
    else:
        ScriptedWorld.join(world.again())


@rule("join.duplicate-rank", COORDINATOR)
@variants(rank=labelled(1, 2))
def test_duplicates_make_no_world(world: World, rank: int) -> None:
    joining = world.start_coordinator(3)
    first, second = world.scripted_worker(rank), world.connect(f"scripted {rank} again")
    first.settle()
    joining.expect_waiting("for a second rank")
    second.announce(rank)
    _expect_one_counted(world, joining, rank, first, second)


@rule("join.duplicate-rank", COORDINATOR, "in-pieces")
@variants(cuts={"first": (2, 0), "second": (0, 2), "both": (1, 3)})
def test_duplicates_that_come_in_pieces(world: World, cuts: tuple[int, int]) -> None:
    """The coordinator gets the first piece of each announcement before the rest of either."""
    joining = world.start_coordinator(3)
    twins = [world.connect("scripted 1"), world.connect("scripted 1 again")]
    starts = [u32(1)[:cut] for cut in cuts]
    rests = [u32(1)[cut:] for cut in cuts]
    for twin, piece in zip(twins * 2, starts + rests, strict=True):
        twin.write(piece, "bytes of rank 1")
        twin.await_effect(0.002)
    _expect_one_counted(world, joining, 1, *twins)


def _expect_one_counted(
    world: World, joining: AdapterCall, rank: int, first: ScriptedPeer, second: ScriptedPeer
) -> None:
    """Check that the join fails, or that a round counts only one of the two duplicates."""
    second.settle()
    world.loop.await_idle(0.02, until=joining.has_replied)
    missing = world.late_worker(3 - rank)
    if not joining.succeeds():
        return
    # The coordinator may drop one duplicate and wait for the missing rank.
    reducing = joining.rank.allreduce(bits([1]))
    for worker, value in ((first, 10), (second, 100), (missing, 1000)):
        if worker:
            worker.send_frame(bits([value]))
    result = reducing.values()
    if not any(same(bits([right]), result) for right in (1011, 1101)):
        expected = f"an error when rank {rank} joins twice"
        seen = f"the join succeeded, and inputs 1, 10 and 100 summed to {show(result)}"
        reducing.fail(Check.VALUES, "wrong", expected, seen)


@rule("join.duplicate-rank", COORDINATOR)
@variants(
    place={
        "9-of-10": (10, 9),
        "33-of-70": (70, 33),
        "65-of-70": (70, 65),
        "257-of-260": (260, 257),
    },
    is_last={"at-once": False, "last": True},
)
def test_a_duplicate_in_a_large_world(world: World, place: tuple[int, int], is_last: bool) -> None:
    """Rank 1 is missing, so counting the duplicate would make the world look complete."""
    size, rank = place
    others = [number for number in range(2, size) if number != rank]
    joining = world.start_coordinator(size)
    workers = []
    for number in [rank, *others, rank] if is_last else [rank, rank, *others]:
        if worker := world.late_worker(number):
            worker.settle(0.005)
            workers.append(worker)
    if world.loop.await_idle(0.02, until=joining.has_replied):
        joining.expect_error()
        return
    # The coordinator may drop one duplicate and wait for the missing rank.
    if missing := world.late_worker(1):
        workers.append(missing)
    if joining.succeeds():
        reducing = joining.rank.allreduce(bits([1]))
        for worker in workers:
            worker.send_frame(bits([1]))
        reducing.expect_values(bits([size]))


@rule("join.strays-ignored", COORDINATOR, "many")
@variants(behaviour={name: STRAYS[name] for name in ("silent", "probe", "http")})
def test_many_strays_among_the_workers(world: World, behaviour: tuple[bytes, bool]) -> None:
    words, closes = behaviour
    joining, workers = world.start_coordinator(4), []
    for number, strays in enumerate((1, 9, 130), 1):
        for _ in range(strays):
            stray = world.connect("scripted stray")
            stray.write(words, "no rank")
            if closes:
                stray.close()
            world.loop.await_idle(until=joining.has_replied)
        workers.append(world.scripted_worker(number))
        workers[-1].settle()
    joining.expect_ok()
    ScriptedWorld(world, joining.rank, workers).check_usable()


@rule("join.strays-ignored", COORDINATOR)
@variants(behaviour=STRAYS)
def test_strays_do_not_stop_a_join(world: World, behaviour: tuple[bytes, bool]) -> None:
    words, closes = behaviour
    joining, stray = _joining_with_a_stray(world)
    stray.write(words, "no rank")
    stray.settle()
    if closes:
        stray.close()
    joining.expect_waiting("for rank 1", seconds=0.01)
    worker = world.scripted_worker(1)
    joining.expect_ok()
    ScriptedWorld(world, joining.rank, [worker]).check_usable()


@rule("join.failure-releases-workers", COORDINATOR, "bad-rank")
def test_a_failed_join_hangs_up(world: World) -> None:
    joining = world.start_coordinator(3)
    good_worker = world.scripted_worker(1)
    good_worker.settle()
    world.scripted_worker(3)
    with setup():
        joining.expect_error()
    expect_end(good_worker)


@rule("join.failure-releases-workers", COORDINATOR, "unannounced")
def test_a_failed_join_hangs_up_on_those_yet_to_announce(world: World) -> None:
    joining, offender = world.start_coordinator(4), world.connect("scripted 0")
    silent, halfway = world.connect("scripted 1"), world.connect("scripted 2")
    halfway.write(u32(2)[:2], "the start of rank 2")
    halfway.await_effect(0.002)
    offender.announce(0)
    with setup():
        joining.expect_error()
    expect_end(silent)
    expect_end(halfway)


@rule("join.failure-releases-workers", COORDINATOR)
@variants(offence={"rank-zero": 0, "beyond-many": 70})
def test_a_failed_join_hangs_up_on_everyone(world: World, offence: int) -> None:
    joining = world.start_coordinator(70)
    good_workers = []
    for number in range(68, 0, -1):
        good_workers.append(world.scripted_worker(number))
        good_workers[-1].settle(0.005)
    offender = world.scripted_worker(offence)
    with setup():
        joining.expect_error()
    for peer in [*good_workers, offender]:
        expect_end(peer)


def _joining_with_a_stray(world: World, size: int = 2) -> tuple[AdapterCall, ScriptedPeer]:
    joining = world.start_coordinator(size)
    stray = world.connect("scripted stray")
    joining.expect_waiting("for a rank")
    return joining, stray


def _expect_no_slot_taken(
    world: World,
    joining: AdapterCall,
    stray: ScriptedPeer,
    earlier: Sequence[ScriptedPeer | None] = (),
) -> None:
    """Check that the join fails, or ignores the stray and gives the last slot to a real worker."""
    stray.settle()
    world.loop.await_idle(0.005, until=joining.has_replied)
    last_rank = len(earlier) + 1
    workers = [worker for worker in (*earlier, world.late_worker(last_rank)) if worker]
    if not joining.succeeds():
        return
    if len(workers) < last_rank:
        joining.fail(Check.WAITING, "wrong", f"the join to fail or to wait for rank {last_rank}")
    ScriptedWorld(world, joining.rank, workers).check_usable()
