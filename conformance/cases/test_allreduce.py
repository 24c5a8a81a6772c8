"""The all-reduce as an exchange: who sends what, at which lengths, round after round."""

from collections.abc import Sequence
from itertools import permutations

from hypothesis import strategies as st

from conformance.cases.machine import Conversation
from conformance.cases.samples import LENGTHS, start_reading
from conformance.catalogue import BOTH, COORDINATOR, WORLD, labelled, rule, variants
from conformance.harness.arrays import bits, noise, patterns
from conformance.harness.ensemble import Ensemble
from conformance.harness.generation import Search, arrays, spell
from conformance.harness.oracle import rank_order_sum
from conformance.harness.star import Star
from conformance.harness.violation import suspecting
from conformance.harness.world import World

WORLD_SIZES = labelled(1, 2, 3, 4, 8)


@rule("allreduce.star", BOTH, "size")
@variants(size=labelled(2, 3, 4, 5, 6, 7, 8, 9, 16, 17, 33))
def test_one_round(world: World, size: int) -> None:
    star = Star.join(world, size)
    inputs = star.inputs(67)
    star.check_allreduce(inputs)
    star.rank.request("buffer").expect_values(rank_order_sum(inputs))


@rule("allreduce.star", COORDINATOR, "waits-for")
@variants(late=labelled(1, 2, 3))
def test_no_result_before_the_last_frame(world: World, late: int) -> None:
    star = Star.join(world, 4)
    reduction = star.start_allreduce(star.inputs(5))
    reduction.deliver_except(late - 1)
    reduction.call.expect_waiting(f"for the frame of rank {late}", seconds=0.02)
    star.peers[late - 1].send_frame(reduction.due[late - 1])
    reduction.expect_sum()


@rule("allreduce.star", BOTH, "zeros")
def test_zeros_are_sent_like_any_values(world: World) -> None:
    star = Star.join(world, 3)
    for silent in range(len(star.peers) + 1):
        inputs = star.inputs(6)
        inputs[silent] = bits([0] * 6)
        star.check_allreduce(inputs)
    star.check_allreduce([bits([0] * 6)] * len(inputs))


@rule("allreduce.empty", BOTH, "size")
@variants(size=labelled(2, 4))
def test_an_empty_round_exchanges_frames(world: World, size: int) -> None:
    star = Star.join(world, size)
    with suspecting("an empty all-reduce does not exchange its frames"):
        reducing, nothing = start_reading(star, "allreduce", 0)
        star.peers[-1].send_frame(nothing)
        reducing.expect_values(nothing)
        for peer in star.peers if star.is_coordinator else []:
            peer.expect_frame(nothing)
    for length in (3, 0, 0, 2):
        star.check_round(length)


@rule("allreduce.world-of-one", COORDINATOR, "unchanged")
def test_a_world_of_one(world: World) -> None:
    with suspecting("a world of 1 is not handled", "error", "hang"):
        star = Star.join(world, 1)
        for length in (5, 0, 1, 5000):
            star.check_round(length)
    star.check_allreduce([patterns([0x80000000, 1, 0x807FFFFF, 0x7F800000, 0x7FC00000])])


@rule("allreduce.any-length", BOTH)
@variants(lengths=LENGTHS)
def test_lengths_at_the_edges(world: World, lengths: Sequence[int]) -> None:
    star = Star.join(world, 3)
    for length in lengths:
        star.check_round(length)


@rule("allreduce.any-sequence", BOTH)
@variants(
    lengths={
        "same-length": [12] * 6,
        "shrinking": [9000, 300, 40, 5, 1, 0, 4],
        "changing": [7, 70_000, 3, 3, 0, 1025, 70_001, 1, 1024, 69_999, 2],
        "many-rounds": [(round_ * 7) % 23 for round_ in range(1100)],
    }
)
def test_rounds_leave_nothing_behind(world: World, lengths: Sequence[int]) -> None:
    star = Star.join(world, 3)
    for length in lengths:
        star.check_round(length)


@rule("allreduce.any-sequence", BOTH, "same-values")
def test_a_repeated_input_is_reduced_again(world: World) -> None:
    star = Star.join(world, 3)
    inputs = star.inputs(8)
    for changed in (None, None, -1, 0):
        if changed is not None:
            inputs[changed] = star.fresh(8)
        star.check_allreduce(inputs)


@rule("allreduce.any-sequence", BOTH, "generated")
def test_any_conversation(search: Search) -> None:
    search.run_machine(lambda: Conversation(search), examples=8)


@rule("allreduce.real-processes", WORLD, "size")
@variants(size=WORLD_SIZES)
def test_whole_worlds(world: World, size: int) -> None:
    ensemble = Ensemble.of(world, size)
    for length in (67, 0, 1, 67, 40_001, 3):
        ensemble.check_round(length)


@rule("allreduce.real-processes", WORLD, "connect")
@variants(order=labelled(*permutations((1, 2, 3))))
def test_whole_worlds_in_any_order(world: World, order: tuple[int, ...]) -> None:
    ensemble = Ensemble.of(world, 4, order)
    for worker in order:
        ensemble.check_transfer(worker, ensemble.fresh(3), upward=True)
        ensemble.check_transfer(worker, ensemble.fresh(2), upward=False)
    ensemble.check_round(67)


@rule("allreduce.real-processes", WORLD, "generated")
def test_any_whole_world(world: World, search: Search) -> None:
    def check(data: st.DataObject) -> None:
        size = data.draw(st.integers(1, 4), "world size")
        order = data.draw(st.permutations(range(1, size)), "connect order")
        length = data.draw(st.integers(0, 6), "length")
        inputs = [data.draw(arrays(length), f"rank {rank}") for rank in range(size)]
        search.note(f"connect order {order}; inputs {' '.join(map(spell, inputs))}")
        Ensemble.of(world, size, order).check_allreduce(inputs)

    search.run(check, examples=10)


@rule("allreduce.aggregator", BOTH, "rounds")
def test_the_aggregator(world: World) -> None:
    star = Star.join(world, 3)
    for length in (67, 0, 3):
        star.check_allreduce(star.inputs(length), verb="aggregate")


@rule("allreduce.loopback-pair", WORLD, "sum")
def test_the_loopback_pair(world: World) -> None:
    rank = world.spawn("the pair")
    for length in (67, 0, 5000):
        inputs = [noise(length, 1), noise(length, 2)]
        pairing = rank.request("pair", *inputs)
        for result in pairing.arrays(2):
            pairing.compare(rank_order_sum(inputs), result, any_nan=True)
