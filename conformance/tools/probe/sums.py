"""Tests the coordinator's sum although its first term, rank 0's values, is unknown.

The workers send values near 1e30. The first addition *swamps* rank 0's values: it rounds them away
entirely, so the right result is known to the bit. To test small values, ranks 1 and 2 send large
values that cancel each other, and the higher ranks send the small ones.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations

import numpy as np
from numpy.typing import NDArray

from conformance.harness.program_world import ProgramWorld
from conformance.model.events import Event
from conformance.model.violation import Arrays, Check, Violation, fail
from conformance.spec import arrays
from conformance.spec.arrays import SIGN, Bits, bits, floats, noise, patterns
from conformance.spec.oracle import frame, rank_order_sum
from conformance.tools.probe import watching
from conformance.tools.probe.as_coordinator import Coordinator
from conformance.tools.probe.script import Script

# The values that the workers send: a row for each worker, and a column for each element.
Table = Bits

# Values below this are swamped: it is under half the spacing of float32 at 2^97, the smallest value
# that `huge` gives.
LARGEST_SWAMPED = 1e20
WILD_HINT = "probe can judge sums only while the program's values are finite and small"
# For each world size: the order in which the workers connect, and the order in which they send. In
# the larger worlds, neither is rank order.
ORDERS = {2: ((1,), (1,)), 4: ((2, 3, 1), (3, 1, 2)), 5: ((2, 4, 1, 3), (3, 1, 4, 2))}
_EXPONENT_SHIFT = np.uint32(96 << 23)
_POOL = 256
# Each start of the program tests only as many columns as its round has elements. After a wrong sum,
# probe gathers this many columns for the diagnosis, in at most this many starts.
_EVIDENCE_COLUMNS, _MOST_STARTS = 64, 16


@dataclass(frozen=True)
class Columns:
    """The values that the workers send in one test of the sum. A column is one element."""

    table: Table
    # How many of the first columns must be tried. The others fill up a longer round.
    needed: int


def huge(length: int, seed: int) -> Bits:
    """Return random values of either sign, near 1e30."""
    return noise(length, seed) + _EXPONENT_SHIFT


def is_swamped(values: Bits) -> NDArray[np.bool_]:
    """Return which elements are finite, and small enough to be lost beside the workers' values."""
    with np.errstate(all="ignore"):
        return np.abs(floats(values)) < LARGEST_SWAMPED


def single(length: int) -> Columns:
    """Return large values for the single worker of a world of 2."""
    return Columns(huge(max(length, _EVIDENCE_COLUMNS), 1)[None], 1)


def order_sensitive(size: int, length: int) -> Columns:
    """Return columns that tell rank order from any other order, and float32 from float64."""
    pool = _order_sensitive_pool(size)
    more = np.array([huge(length, size + rank) for rank in range(1, size)])
    return Columns(np.hstack([pool.table, more]), pool.needed)


@functools.cache
def _order_sensitive_pool(size: int) -> Columns:
    """Return random columns, led by a few that together expose every wrong way of summing."""
    table = np.array([huge(_POOL, rank) for rank in range(1, size)])
    rivals = [rank_order_sum(order) for order in permutations(table)]
    rivals.append(bits(floats(table).astype(np.float64).sum(axis=0)))
    rivals.append(rank_order_sum([table[0], rank_order_sum(list(table[1:]))]))
    differs = np.array(rivals) != rank_order_sum(list(table))
    chosen = []
    while differs.any():
        chosen.append(int(differs.sum(axis=0).argmax()))
        differs = differs[~differs[:, chosen[-1]]]
    return Columns(np.hstack([table[:, chosen], table]), len(chosen))


def after_cancelling(size: int, *columns: tuple[int, ...]) -> Columns:
    """Return columns in which ranks 1 and 2 cancel each other.

    Each tuple has the bits that ranks 3 and up send. Ranks beyond its end send -0.
    """
    big = int(huge(1, 0)[0])
    return _from_columns(size, [(big, big ^ SIGN, *column) for column in columns])


def non_finite(size: int) -> Columns:
    largest, infinity = arrays.LARGEST, arrays.INFINITY
    columns = [
        (largest, largest, largest | SIGN),
        (infinity | SIGN, largest),
        (largest, infinity | arrays.QUIET),
        (infinity, largest, infinity | SIGN),
    ]
    return _from_columns(size, columns)


def _from_columns(size: int, columns: Sequence[tuple[int, ...]]) -> Columns:
    """Build a table from tuples that each give one element's bits for ranks 1, 2 and so on.

    Ranks beyond the end of a tuple send -0. Bits for ranks beyond the world are dropped.
    """
    padded = [[*column, SIGN, SIGN][: size - 1] for column in columns]
    return Columns(patterns(padded).T, len(columns))


def check_sum(
    world: ProgramWorld,
    script: Script,
    columns: Columns,
    *,
    in_pieces: bool = False,
    gathers_evidence: bool = False,
) -> None:
    """Send the needed columns, one round for each start of the program. Fail on a wrong sum.

    With `gathers_evidence`, continue after a wrong sum until enough values show its cause.
    """
    length = len(script.results[script.longest])
    tried: list[Table] = []
    seen: list[Bits] = []
    evidence: list[Event] = []
    while (done := length * len(tried)) < (_EVIDENCE_COLUMNS if evidence else columns.needed):
        world.clear()
        table = columns.table[:, np.arange(done, done + length) % columns.table.shape[1]]
        result = result_of(world, script, table, in_pieces=in_pieces)
        if not (evidence or arrays.same(_sum_of(table), result)):
            evidence = list(world.recorder.events)
        tried.append(table)
        seen.append(result)
        can_go_on = len(tried) < _MOST_STARTS and done + length < columns.table.shape[1]
        if evidence and not (gathers_evidence and can_go_on):
            break
    if evidence:
        world.recorder.clear()
        world.recorder.events.extend(evidence)
        _fail(_addends(np.hstack(tried)), np.concatenate(seen), length)


def check_scale(world: ProgramWorld, script: Script) -> None:
    """Check that rank 0's values are small enough to be swamped, as the control of a sum.

    The workers send their usual values, so huge values of rank 0 would show in the result.
    """
    table = np.array(script.rounds[script.longest])
    if not is_swamped(result_of(world, script, table, in_rank_order=True)).all():
        seen = "they are huge or not finite in some runs"
        fail(Check.VALUES, "wrong", "rank 0's values to be small", seen)


def first_bad_round(world: ProgramWorld, script: Script) -> tuple[int, Violation] | None:
    """Send large values in every round. Return the first bad round's index and violation, if any.

    A bad round need not be a fault: earlier sums may have made rank 0 stop, or grown its values.
    """
    size, reached = script.world_size, 0

    def body() -> None:
        nonlocal reached
        coordinator = Coordinator(world, size, ORDERS[size][0])
        coordinator.reach(script, 0)
        for reached in range(len(script)):
            length = len(script.results[reached])
            table = huge(length * (size - 1), reached).reshape(size - 1, length)
            coordinator.send(list(table))
            if not arrays.same(_sum_of(table), coordinator.results(length)):
                fail(Check.VALUES, "wrong", f"the right sum in round {reached + 1}", "it is wrong")

    violation = world.attempt(body)
    return (reached, violation) if violation else None


def result_of(
    world: ProgramWorld,
    script: Script,
    table: Table,
    *,
    in_pieces: bool = False,
    in_rank_order: bool = False,
) -> Bits:
    """Start a coordinator, send `table` in the script's `longest` round, and return the result."""
    size = len(table) + 1
    ranks = tuple(range(1, size))
    order, arrival = (ranks, ranks) if in_rank_order else ORDERS[size]
    coordinator = Coordinator(world, size, order)
    coordinator.reach(script, script.longest)
    patience = script.patience(script.longest)
    for rank in arrival:
        coordinator.expect_no_result(
            f"all frames but that of rank {rank}", coordinator.program.peers
        )
        data, peer = frame(table[rank - 1]), coordinator.peers[rank]
        if in_pieces:
            for _ in watching.write_in_pieces(peer, data, patience):
                pass
        else:
            peer.write(data, None)
        if rank != arrival[-1]:
            peer.await_effect()
    return coordinator.results(table.shape[1])


def _sum_of(table: Table) -> Bits:
    return rank_order_sum(_addends(table))


def _addends(table: Table) -> tuple[Bits, ...]:
    """Return all terms of the sum. Ones stand in for rank 0's values, which are swamped anyway."""
    return bits(np.ones(table.shape[1])), *table


def _fail(addends: tuple[Bits, ...], seen: Bits, length: int) -> None:
    expected = rank_order_sum(addends)
    wrong = arrays.differences(expected, seen, any_nan=True)
    at = int(wrong[0])
    terms = " + ".join(str(floats(values)[at]) for values in addends[1:])
    fail(
        Check.VALUES,
        "wrong",
        f"{arrays.show_element(expected, at)} as element {at % length},"
        f" from rank 0's small value + {terms}",
        f"it is {arrays.show_element(seen, at)}; {wrong.size} of {len(seen)} differ",
        arrays=Arrays(expected, seen, addends),
    )
