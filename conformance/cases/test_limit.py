"""Tests counts, ranks and world sizes that are too large to support."""

from conformance.cases.registry import labelled, limits_memory, rule, variants
from conformance.cases.samples import MEMORY_ALLOWANCE, READING_VERBS, start_reading
from conformance.harness.expect import setup
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.model.case import BOTH, COORDINATOR, WORKER
from conformance.model.violation import CannotRunHere
from conformance.spec.oracle import u32

# Each count's size in bytes is huge, negative or small, depending on the integer type that a port
# uses.
_COUNTS = (0x10000000, 0x1FFFFFF0, 0x3FFFFFF0, 0x50000000, 0x7FFFFFFF, 0x90000000, 0xFFFFFFFF)


@rule("limit.huge-count", BOTH)
@variants(verb=READING_VERBS, count={f"{count:08x}": count for count in _COUNTS})
@limits_memory
def test_a_huge_count_allocates_nothing(world: World, verb: str, count: int) -> None:
    scripted = ScriptedWorld.join(world)
    if not scripted.rank.process.limit_memory_growth(MEMORY_ALLOWANCE):
        raise CannotRunHere("this system cannot limit another process's memory")
    call, _ = start_reading(scripted, verb, 3)
    scripted.peers[0].write(u32(count), f"count {count}")
    # A port may allocate as bytes arrive instead of having a limit, so end the stream too.
    scripted.peers[0].half_close()
    call.expect_error()


@rule("limit.huge-count", BOTH, "later")
@variants(verb=READING_VERBS)
@limits_memory
def test_a_huge_count_with_some_values_after_use(world: World, verb: str) -> None:
    """A port may delay the allocation until the first values have arrived."""
    scripted = ScriptedWorld.join(world, 4)
    with setup():
        scripted.check_usable()
    if not scripted.rank.process.limit_memory_growth(MEMORY_ALLOWANCE):
        raise CannotRunHere("this system cannot limit another process's memory")
    call, _ = start_reading(scripted, verb, 3)
    scripted.peers[-1].write(u32(_COUNTS[1]) + bytes(2**21), f"count {_COUNTS[1]}, and 2 MiB")
    scripted.peers[-1].half_close()
    call.expect_error()


@rule("limit.rank", WORKER)
@variants(number=labelled(2**32, 2**32 + 1, 2**33 + 7, 2**39 + 2**31))
def test_a_rank_beyond_u32(world: World, number: int) -> None:
    world.listen()
    world.start_worker(number, number + 1).expect_error()
    ScriptedWorld.join(world.again())


@rule("limit.world-size", COORDINATOR)
@variants(size=labelled(2**32 + 2, 2**33 + 1, 2**36 + 2**31, 2**40))
@limits_memory
def test_a_world_beyond_u32(world: World, size: int) -> None:
    rank = world.spawn("rank 0")
    rank.process.limit_memory_growth(MEMORY_ALLOWANCE)
    world.start_coordinator(size, rank).expect_error()
    ScriptedWorld.join(world.again())
