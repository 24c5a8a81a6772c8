"""Tests the all-reduce as an exchange: who sends what, at which lengths, round after round."""

from collections.abc import Sequence
from itertools import permutations

from conformance.cases.registry import draws, labelled, rule, variants
from conformance.cases.samples import BEYOND_BUFFERS, LENGTHS, spread, start_reading
from conformance.harness.expect import expect_frame
from conformance.harness.process_world import ProcessWorld
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.search import Search
from conformance.harness.world import World
from conformance.model.case import BOTH, COORDINATOR, WORLD
from conformance.model.violation import Arrays
from conformance.spec.arrays import SIGN, bits, noise, patterns, spell
from conformance.spec.oracle import rank_order_sum


@rule("allreduce.star", BOTH, "size")
@variants(size=labelled(2, 3, 4, 5, 6, 7, 8, 9, 16, 17, 33))
def test_one_round(world: World, size: int) -> None:
    scripted = ScriptedWorld.join(world, size)
    inputs = scripted.inputs(67)
    scripted.check_allreduce(inputs)
    scripted.rank.request("buffer").expect_values(rank_order_sum(inputs))


@rule("allreduce.star", COORDINATOR, "waits-for")
@variants(late=labelled(1, 2, 3))
def test_no_result_before_the_last_frame(world: World, late: int) -> None:
    scripted = ScriptedWorld.join(world, 4)
    reduction = scripted.start_allreduce(scripted.inputs(5))
    reduction.deliver_except(late - 1)
    reduction.call.expect_waiting(f"for the frame of rank {late}", seconds=0.02)
    scripted.peers[late - 1].send_frame(reduction.due[late - 1])
    reduction.expect_sum()


@rule("allreduce.star", BOTH, "zeros")
def test_zeros_are_sent_like_any_values(world: World) -> None:
    scripted = ScriptedWorld.join(world, 3)
    for zeroed in range(len(scripted.peers) + 1):
        inputs = scripted.inputs(6)
        inputs[zeroed] = bits([0] * 6)
        scripted.check_allreduce(inputs)
    scripted.check_allreduce([bits([0] * 6)] * len(inputs))


@rule("allreduce.empty", BOTH, "size")
@variants(size=labelled(2, 4))
def test_an_empty_round_exchanges_frames(world: World, size: int) -> None:
    scripted = ScriptedWorld.join(world, size)
    reducing, nothing = start_reading(scripted, "allreduce", 0)
    scripted.peers[-1].send_frame(nothing)
    reducing.expect_values(nothing)
    if scripted.is_coordinator:
        for peer in scripted.peers:
            expect_frame(peer, nothing)
    for length in (3, 0, 0, 2):
        scripted.check_round(length)


@rule("allreduce.world-of-one", COORDINATOR, "unchanged")
def test_a_world_of_one(world: World) -> None:
    scripted = ScriptedWorld.check_join(world, 1)
    for length in (5, 0, 1, 5000):
        scripted.check_round(length)
    scripted.check_allreduce([patterns([0x80000000, 1, 0x807FFFFF, 0x7F800000, 0x7FC00000])])


@rule("allreduce.any-length", BOTH)
@variants(lengths=LENGTHS)
@rule("allreduce.any-sequence", BOTH)
@variants(
    lengths={
        "same-length": [12] * 6,
        "shrinking": [9000, 300, 40, 5, 1, 0, 4],
        "changing": [7, 70_000, 3, 3, 0, 1025, 70_001, 1, 1024, 69_999, 2],
        "many-rounds": [(round_ * 7) % 23 for round_ in range(1100)],
    }
)
def test_rounds_of_each_length_in_turn(world: World, lengths: Sequence[int]) -> None:
    scripted = ScriptedWorld.join(world, 3)
    for length in lengths:
        scripted.check_round(length)


@rule("allreduce.any-sequence", BOTH, "same-values")
def test_a_repeated_input_is_reduced_again(world: World) -> None:
    scripted = ScriptedWorld.join(world, 3)
    inputs = scripted.inputs(8)
    for changed in (None, None, -1, 0):
        if changed is not None:
            inputs[changed] = scripted.fresh(8)
        scripted.check_allreduce(inputs)


@rule("allreduce.real-processes", WORLD, "size")
@variants(size=labelled(1, 2, 3, 4, 8))
def test_whole_worlds(world: World, size: int) -> None:
    processes = ProcessWorld(world, [world.implementation] * size).join()
    for length in (67, 0, 1, 67, 40_001, 3):
        processes.check_round(length)


@rule("allreduce.real-processes", WORLD, "connect")
@variants(order=labelled(*permutations((1, 2, 3))))
def test_whole_worlds_in_any_order(world: World, order: tuple[int, ...]) -> None:
    processes = ProcessWorld(world, [world.implementation] * 4).join(order)
    for worker in order:
        processes.check_transfer(worker, processes.fresh(3), upward=True)
        processes.check_transfer(worker, processes.fresh(2), upward=False)
    processes.check_round(67)


@rule("allreduce.real-processes", WORLD, "generated")
@draws
def test_any_whole_world(world: World, search: Search) -> None:
    def check() -> None:
        size = search.draw.integer(1, 4)
        order = search.draw.permutation(range(1, size))
        length = search.draw.integer(0, 6)
        inputs = [search.draw.array(length) for _ in range(size)]
        search.note(f"connect order {order}; inputs {' '.join(map(spell, inputs))}")
        ProcessWorld.of(world, size, order).check_allreduce(inputs)

    search.run(check, examples=10)


@rule("allreduce.aggregator", BOTH, "rounds")
def test_the_aggregator(world: World) -> None:
    scripted = ScriptedWorld.join(world, 3)
    for length in (67, 0, 3):
        scripted.check_allreduce(scripted.inputs(length), verb="aggregate")


@rule("allreduce.aggregator", BOTH, "like-the-transport")
def test_the_aggregator_hides_nothing(world: World) -> None:
    scripted = ScriptedWorld.join(world, 5)
    zeros = [spread([SIGN, 1], 67)] * (len(scripted.peers) + 1)
    for inputs in (scripted.inputs(70_001), zeros):
        scripted.check_allreduce(inputs, verb="aggregate")
    reduction = scripted.start_allreduce(scripted.inputs(5), "aggregate")
    reduction.deliver_except(0)
    scripted.peers[0].send_frame(scripted.fresh(4))
    reduction.call.expect_error()
    scripted.rank.expect_buffer_unchanged(reduction.inputs[0])


@rule("allreduce.loopback-pair", WORLD)
@variants(lengths={"sum": (67, 0, 5000), "beyond-buffers": (BEYOND_BUFFERS,)})
def test_the_loopback_pair(world: World, lengths: Sequence[int]) -> None:
    rank = world.spawn("the pair")
    for length in lengths:
        inputs = [noise(length, 1), noise(length, 2)]
        pairing = rank.request("pair", *inputs)
        for result in pairing.arrays(2):
            pairing.compare(Arrays(rank_order_sum(inputs), result), any_nan=True)
