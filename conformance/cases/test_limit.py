"""Absurd sizes."""

from conformance.cases.registry import labelled, rule, variants
from conformance.cases.samples import MEMORY_ALLOWANCE, start_reading
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.model.case import BOTH, COORDINATOR, WORKER
from conformance.model.violation import CannotRunHere
from conformance.spec.oracle import u32


@rule("limit.huge-count", BOTH)
@variants(verb=labelled("recv", "allreduce"), count={"7fffffff": 2**31 - 1, "ffffffff": 2**32 - 1})
def test_a_huge_count_allocates_nothing(world: World, verb: str, count: int) -> None:
    scripted = ScriptedWorld.join(world)
    if not scripted.rank.process.limit_memory_growth(MEMORY_ALLOWANCE):
        raise CannotRunHere("this system cannot limit another process's memory")
    call, _ = start_reading(scripted, verb, 3)
    scripted.peers[0].write(u32(count), f"count {count}")
    # Reading on as bytes come is as good as a limit, so the stream ends too.
    scripted.peers[0].half_close()
    call.expect_error()


@rule("limit.rank", WORKER)
@variants(number=labelled(2**32, 2**32 + 1))
def test_a_rank_beyond_u32(world: World, number: int) -> None:
    world.listen()
    world.start_worker(number, number + 1).expect_error()
    ScriptedWorld.join(world.again())


@rule("limit.world-size", COORDINATOR)
@variants(size=labelled(2**32 + 2, 2**40))
def test_a_world_beyond_u32(world: World, size: int) -> None:
    rank = world.spawn("rank 0")
    rank.process.limit_memory_growth(MEMORY_ALLOWANCE)
    world.start_coordinator(size, rank).expect_error()
    ScriptedWorld.join(world.again())
