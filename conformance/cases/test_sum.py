"""Tests the arithmetic of the sum. A worker does none, and must return the result unchanged."""

from itertools import permutations, product

import numpy as np

from conformance.cases.registry import draws, labelled, rule, variants
from conformance.cases.samples import CONNECT_ORDERS, ODD_LENGTH, SPREADS, WORKER_ORDERS, spread
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.search import Search
from conformance.harness.world import World
from conformance.model.case import BOTH, COORDINATOR
from conformance.spec.arrays import SIGN, bits, spell
from conformance.spec.special_values import (
    NON_FINITE,
    ROUNDINGS,
    SUBNORMALS,
    ZEROS,
    Columns,
    every_order,
)

# With a length of None, each value fills an array of its own. That puts the value in every lane of
# a vector, and makes frames of only zeros.
LAYOUTS = {**SPREADS, "uniform": None}


@rule("sum.rank-order", COORDINATOR, "arrival")
@variants(arrival={**WORKER_ORDERS, "54321": (5, 4, 3, 2, 1)})
def test_arrival_order_does_not_matter(world: World, arrival: tuple[int, ...]) -> None:
    scripted = ScriptedWorld.join(world, len(arrival) + 1)
    scripted.check_allreduce(scripted.inputs(200), sorted(arrival))
    scripted.check_allreduce(scripted.inputs(200), arrival)


@rule("sum.rank-order", COORDINATOR, "arrival-long")
def test_arrival_order_does_not_matter_for_long_frames(world: World) -> None:
    scripted = ScriptedWorld.join(world, 4)
    scripted.check_allreduce(scripted.inputs(300_001), (1, 2, 3))
    scripted.check_allreduce(scripted.inputs(300_001), (3, 1, 2))


@rule("sum.rank-order", COORDINATOR, "connect")
@variants(order=CONNECT_ORDERS)
def test_connect_order_does_not_matter(world: World, order: tuple[int, ...]) -> None:
    scripted = ScriptedWorld.join(world, len(order) + 1, order=order)
    scripted.check_allreduce(scripted.inputs(200), sorted(order))


@rule("sum.rank-order", COORDINATOR, "cancellation")
def test_the_classic_cancellation(world: World) -> None:
    scripted = ScriptedWorld.join(world, 3)
    for values in permutations((1e8, 1, -1e8)):
        scripted.check_allreduce([bits([value]) for value in values])


@rule("sum.rank-order", COORDINATOR, "generated")
@draws
def test_any_values_in_any_order(world: World, search: Search) -> None:
    def check() -> None:
        size = search.draw.integer(2, 5)
        order = search.draw.permutation(range(1, size))
        arrival = search.draw.permutation(range(1, size))
        length = search.draw.integer(1, 9)
        inputs = [search.draw.array(length) for _ in range(size)]
        search.note(f"connect order {order}; arrival order {arrival}")
        search.note(f"inputs {' '.join(map(spell, inputs))}")
        scripted = ScriptedWorld.join(world, size, order=order)
        reduction = scripted.start_allreduce(inputs)
        for number in arrival:
            scripted.peers[number - 1].send_frame(inputs[number])
            scripted.peers[number - 1].await_effect(0.001)
        reduction.expect_sum()

    search.run(check, examples=16)


@rule("sum.float32", COORDINATOR, "size")
@variants(size=labelled(2, 3, 8))
def test_ordinary_values_round_at_each_step(world: World, size: int) -> None:
    ScriptedWorld.join(world, size).check_round(1000)


@rule("sum.float32", BOTH, "every-exponent")
def test_values_of_every_magnitude(world: World) -> None:
    """No large value may be clipped, and no small value dropped."""
    scripted = ScriptedWorld.join(world, 3)
    exponents = np.arange(2, 252, dtype=np.uint32).repeat(4) << np.uint32(23)
    sign_and_mantissa = np.uint32(0x807FFFFF)
    scripted.check_allreduce(
        [values & sign_and_mantissa | exponents for values in scripted.inputs(len(exponents))]
    )


@rule("sum.float32", BOTH, "ties", columns=ROUNDINGS)
@rule("sum.signed-zero", BOTH, columns=ZEROS)
@rule("sum.subnormals", BOTH, columns=SUBNORMALS)
@rule("sum.non-finite", BOTH, columns=NON_FINITE)
@variants(length=LAYOUTS)
def test_special_values(world: World, columns: Columns, length: int | None) -> None:
    ranks = every_order(columns)
    if length is None:
        elements = zip(*ranks, strict=True)
        rounds = [[spread([word], ODD_LENGTH) for word in element] for element in elements]
    else:
        # A later round may reuse an accumulator, and so take another path.
        rounds = [[spread(values, length) for values in ranks]] * 2
    for size in (3, 2, 9) if world.role == "coordinator" else (3,):
        scripted = ScriptedWorld.join(world.again(), size)
        for inputs in rounds:
            # In a larger world the last three ranks hold the inputs. The others add -0, which
            # changes no sum.
            padding = [spread([SIGN], len(inputs[0]))] * max(size - 3, 0)
            scripted.check_allreduce(padding + inputs[:size])


@rule("sum.signed-zero", BOTH, "blocks")
def test_blocks_of_zeros_among_other_values(world: World) -> None:
    """Each block has another combination of +0, -0 and ordinary values across the ranks."""
    scripted = ScriptedWorld.join(world, 3)
    ranks = len(scripted.peers) + 1
    for block in (32, 512, 2**17 if world.thorough else 2**13):
        kinds = np.array(list(product(range(3), repeat=ranks))).T.repeat(block, axis=1)
        inputs = [np.choose(own, [0, SIGN, scripted.fresh(len(own))]) for own in kinds]
        scripted.check_allreduce([values.astype(np.uint32) for values in inputs])


@rule("sum.rank-order", COORDINATOR, "arrival-in")
@variants(size=labelled(18, 40, 140))
def test_the_order_in_a_large_world(world: World, size: int) -> None:
    """A port may add workers in groups, or in several threads, only in a large world."""
    scripted = ScriptedWorld.join(world, size)
    scripted.check_round(20_001 if size < 100 else 200)
    late = [2, size // 2, 1]
    reduction = scripted.start_allreduce(scripted.inputs(200))
    for batch in ([number for number in range(size - 1, 0, -1) if number not in late], late):
        for number in batch:
            scripted.peers[number - 1].send_frame(reduction.due[number - 1])
        world.loop.await_idle(0.01, until=reduction.call.has_replied)
    reduction.expect_sum()
