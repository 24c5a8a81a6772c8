"""Tests values and lengths that have a pattern, which random inputs never have."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product

import numpy as np

from conformance.cases.registry import rule, variants
from conformance.cases.samples import DIRECTIONS, Amount, Transfer
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.model.case import BOTH
from conformance.spec.arrays import SIGN, Bits
from conformance.spec.oracle import rank_order_sum

_LENGTHS = (67, 2_051, 20_001)
_THOROUGH_LENGTHS = (*_LENGTHS, 300_001)
_RUNS = (1, 2, 3, 16, 17, 127, 128, 255, 256, 257, 1_024, 4_097, 65_537)
# These are chunk sizes in bytes that a port might use: the sizes of segments and datagrams, with
# and without headers, and round numbers.
_CHUNKS = {
    "segments": (
        *(536, 576, 1200, 1220, 1280, 1380, 1400, 1440, 1448, 1452, 1460, 1472, 1500),
        *(8948, 8960, 9000, 14_480, 14_600, 64_240, 65_160, 65_483, 65_495, 65_507, 65_535),
    ),
    "round-numbers": (
        *(
            1000 * times
            for times in (1, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 25, 30, 32, 40, 48, 50, 60, 64)
        ),
        *(1024 * times for times in (3, 5, 10, 12, 20, 24, 40, 48, 60, 63, 96, 100)),
        *(100_000, 250_000, 1_000_000),
    ),
    # Each of these is a multiple of many likely chunk sizes.
    "many-sizes": (480_000, 105 * 4096, 1460 * 362),
}
# Frames of several chunks are tried up to this many bytes.
_SEVERAL_CHUNKS_BYTES = Amount(131_072, 4_000_000)


def _lengths(world: World) -> Sequence[int]:
    return _THOROUGH_LENGTHS if world.thorough else _LENGTHS


@rule("frame.any-length", BOTH, "runs")
@variants(transfer=DIRECTIONS)
def test_runs_of_one_value(world: World, transfer: Transfer) -> None:
    scripted = ScriptedWorld.join(world)
    for values in _with_runs(world):
        transfer(scripted, values)


@rule("allreduce.any-length", BOTH, "runs")
def test_rounds_with_runs_of_one_value(world: World) -> None:
    scripted = ScriptedWorld.join(world, 3)
    for turn, values in enumerate(_with_runs(world)):
        # Adding -0 keeps the runs in the sum. Adding noise exposes a port that skips a run.
        inputs = [np.full_like(values, SIGN) for _ in range(len(scripted.peers) + 1)]
        if turn % 2:
            inputs[(turn + 1) % len(inputs)] = scripted.fresh(len(values))
        inputs[turn // 2 % len(inputs)] = values
        scripted.check_allreduce(inputs)


@rule("frame.any-length", BOTH, "near-repeats")
@variants(transfer=DIRECTIONS)
def test_frames_that_are_almost_the_last_one(world: World, transfer: Transfer) -> None:
    scripted = ScriptedWorld.join(world)
    for length in _lengths(world):
        base = scripted.fresh(length + 1)
        for values in (*_near_repeats(base[:-1]), base[:-1], base, base[:-2], base[1:]):
            transfer(scripted, values)


@rule("allreduce.any-sequence", BOTH, "near-repeats")
def test_rounds_that_are_almost_the_last_one(world: World) -> None:
    scripted = ScriptedWorld.join(world, 3)
    for length, changing in product(_lengths(world), (0, -1)):
        inputs = scripted.inputs(length, exact=True)
        for values in _near_repeats(inputs[changing]):
            inputs[changing] = values
            scripted.check_allreduce(inputs)


@rule("allreduce.any-sequence", BOTH, "related-inputs")
def test_inputs_that_follow_from_each_other(world: World) -> None:
    # A port may multiply equal inputs instead of adding them. With few ranks, both round alike.
    scripted = ScriptedWorld.join(world, 8)
    ranks = len(scripted.peers) + 1
    for length in _lengths(world):
        values = scripted.fresh(length)
        equal, opposite = [values] * ranks, [values, values ^ np.uint32(SIGN)] * (ranks // 2)
        last_sum = [rank_order_sum(equal)] * ranks
        for inputs in (equal, equal, last_sum, opposite, opposite[::-1], equal):
            scripted.check_allreduce(inputs)


@rule("allreduce.any-length", BOTH, "near-repeats-of-an-input")
def test_sums_that_are_almost_one_of_their_inputs(world: World) -> None:
    scripted = ScriptedWorld.join(world, 3)
    ranks = len(scripted.peers) + 1
    for length, main in product(_lengths(world), (0, ranks - 1)):
        values, place = scripted.fresh(length), length * 5 // 7 | 1
        values[place] = SIGN
        # In turn, the sum equals the main input, differs in a zero's sign, and differs in a value.
        for word in (SIGN, 0, scripted.fresh(1)[0]):
            nothing = np.full_like(values, SIGN)
            nothing[place] = word
            scripted.check_allreduce([values if rank == main else nothing for rank in range(ranks)])


@rule("frame.any-length", BOTH, "chunks-of", check=ScriptedWorld.check_both_ways)
@rule("allreduce.any-length", BOTH, "chunks-of", check=ScriptedWorld.check_round)
@variants(chunks=_CHUNKS)
def test_frames_that_fill_their_last_chunk(
    world: World, check: Callable[[ScriptedWorld, int], None], chunks: Sequence[int]
) -> None:
    scripted = ScriptedWorld.join(world)
    for length in _multiples(world, chunks):
        check(scripted, length)


def _multiples(world: World, chunks: Sequence[int]) -> list[int]:
    """Return the lengths at which the values, or the whole frame, fill whole chunks exactly."""
    sizes = set()
    for chunk in chunks:
        whole = [chunk * times for times in range(1, 9) if chunk * times % 4 == 0]
        sizes.add(whole[0])
        several = whole if world.thorough else whole[:2]
        sizes.update(size for size in several if size <= _SEVERAL_CHUNKS_BYTES.of(world))
    return sorted({size // 4 - count_words for size in sizes for count_words in (0, 1)})


def _with_runs(world: World) -> Iterator[Bits]:
    """Yield arrays that hold long runs of +0, of -0 or of one ordinary value."""
    for filler in (0, SIGN, world.fresh(1)[0]):
        runs = [np.full(run, filler, np.uint32) for run in _RUNS]
        yield np.concatenate([part for run in runs for part in (run, world.fresh(1))])
        for length in _lengths(world):
            for kept in (slice(1), slice(-1, None), slice(None, None, 2), slice(length // 2)):
                values = np.full(length, filler, np.uint32)
                values[kept] = world.fresh(length)[kept]
                yield values
    # +0 and -0 are equal as floats, so a port that compares floats takes these for one run.
    yield np.tile(np.array([0] * 300 + [SIGN] * 300 + [0, SIGN], np.uint32), 4)


def _near_repeats(base: Bits) -> Iterator[Bits]:
    """Yield arrays that equal the previous one, or differ so little that a cache may not notice."""
    length, values = len(base), base.copy()
    values[length // 5] = 0
    yield values
    yield values
    # The last flip turns the 0 into -0.
    for index, bit in ((0, 14), (length - 1, 22), (length * 5 // 7 | 1, 0), (length // 5, 31)):
        values = values.copy()
        values[index] ^= np.uint32(1 << bit)
        yield values
    values, swapped = values.copy(), [length // 3, length // 3 + 2]
    values[swapped] = values[swapped[::-1]]
    yield values
