"""Tests the largest worlds and frames that must work."""

from conformance.cases.registry import labelled, rule, variants
from conformance.cases.samples import BEYOND_BUFFERS, DIRECTIONS, Transfer, with_special_ends
from conformance.harness.process_world import ProcessWorld
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.model.case import BOTH, COORDINATOR, WORLD
from conformance.spec.rules import MAX_ELEMENTS, MAX_WORLD_SIZE

BURST = 128


@rule("range.world-size", COORDINATOR, "size")
@variants(size=labelled(65, 129, 256, 257, MAX_WORLD_SIZE))
def test_large_worlds(world: World, size: int) -> None:
    order = [*range(2, size, 2), *range(1, size, 2)[::-1]]
    scripted = ScriptedWorld.check_join(world, size, order=order)
    for index in sorted({0, 63, 127, 128, 254, 255, 256, size - 2} & set(range(size - 1))):
        scripted.check_both_ways(2, index)
    scripted.check_round(33)
    scripted.check_round(3)


@rule("range.world-size", COORDINATOR, "long-frames")
def test_many_ranks_with_long_frames(world: World) -> None:
    ScriptedWorld.check_join(world, 67).check_round(66_001)


@rule("range.world-size", COORDINATOR, "largest-with-long-frames")
def test_many_ranks_that_share_a_budget(world: World) -> None:
    """If the workers share one buffer, each frame is read in many chunks of an odd size."""
    length = 2**17 + 1 if world.thorough else 20_001
    ScriptedWorld.check_join(world, MAX_WORLD_SIZE).check_round(length)


@rule("range.world-size", COORDINATOR, "burst")
def test_workers_that_connect_together(world: World) -> None:
    joining = world.start_coordinator(BURST + 1)
    workers = []
    for number in range(1, BURST + 1):
        workers.append(world.scripted_worker(number))
        # Each overflow of a small listen backlog costs a second, so slow down after the first.
        if world.dialler.backlog_overflowed:
            workers[-1].settle(0.005)
    joining.expect_ok()
    ScriptedWorld(world, joining.rank, workers).check_round(33)


@rule("range.frame-size", BOTH, "largest")
@variants(transfer=DIRECTIONS)
def test_the_largest_frame(world: World, transfer: Transfer) -> None:
    scripted = ScriptedWorld.join(world)
    transfer(scripted, with_special_ends(scripted.fresh(MAX_ELEMENTS)))
    transfer(scripted, scripted.fresh(2))


@rule("range.frame-size", BOTH, "odd-recv")
def test_a_large_frame_that_ends_inside_any_block(world: World) -> None:
    scripted = ScriptedWorld.join(world)
    scripted.check_recv(scripted.fresh(BEYOND_BUFFERS))


@rule("range.frame-size", BOTH, "allreduce")
@variants(shape={"largest": (2, MAX_ELEMENTS), "odd": (4, 2**20 + 2**10 + 15)})
def test_the_largest_rounds(world: World, shape: tuple[int, int]) -> None:
    size, length = shape
    scripted = ScriptedWorld.join(world, size)
    scripted.check_allreduce([with_special_ends(values) for values in scripted.inputs(length)])
    scripted.check_round(2)


@rule("range.frame-size", WORLD, "real-processes")
def test_a_large_round_among_real_processes(world: World) -> None:
    ProcessWorld.of(world, 3).check_round(2**20 - 1)
