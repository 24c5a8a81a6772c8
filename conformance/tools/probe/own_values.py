"""What a plain run shows of rank 0's own values, which are never on the wire."""

from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from conformance.harness.program_world import ProgramWorld
from conformance.spec.arrays import MAGNITUDE, SIGN, Bits, floats, same
from conformance.spec.oracle import rank_order_sum
from conformance.tools.probe import sums
from conformance.tools.probe.script import REACH, Script
from conformance.tools.probe.trials import survives

# A right program has a few rounds in which rank 0 adds zeros, such as those that gather a count.
_TELLING_ROUNDS = 4


@dataclass(frozen=True)
class Oddity:
    """Unless it is certain, a right program could cause it too, and there is no verdict."""

    variant: str
    expected: str
    seen: str
    diagnosis: str
    hint: str
    is_certain: bool


def wild_results(script: Script, *, has_real_workers: bool) -> Oddity | None:
    """Results that are huge or not finite hide whether the sum is right."""
    wild = [index for index in script.filled if not sums.is_swamped(script.results[index]).all()]
    if not wild:
        return None
    result = script.results[wild[0]]
    count = f"{np.count_nonzero(~sums.is_swamped(result))} of {len(result)}"
    oddity = Oddity(
        f"scale-in-round-{wild[0] + 1}",
        f"results that are finite and below {sums.LARGEST_SWAMPED:g}",
        f"{count} elements in round {wild[0] + 1} are not",
        "a plain round's result is huge, or not finite",
        sums.WILD_HINT,
        is_certain=False,
    )
    # Training that diverges stops, recovers, or takes the workers' values with it.
    last = reversed(script.filled)
    lost = list(takewhile(lambda index: np.isnan(floats(script.results[index])).all(), last))
    are_tame = all(sums.is_swamped(values).all() for row in script.rounds for values in row)
    if not (has_real_workers and are_tame and len(lost) >= REACH):
        return oddity
    seen = f"every element is NaN from round {lost[-1] + 1} on, while the workers' values are not"
    return replace(oddity, seen=seen, diagnosis="the results turn to NaN", is_certain=True)


def left_out(world: ProgramWorld, script: Script, *, has_real_workers: bool) -> Oddity | None:
    """Results that are the sum of the workers' values alone, up to the end of the run."""

    def lacks_them(index: int) -> bool:
        result, workers = script.results[index], rank_order_sum(script.rounds[index])
        return bool(np.array_equal(floats(result), floats(workers)))

    lacking = list(takewhile(lacks_them, reversed(script.filled)))
    is_always = len(lacking) == len(script.filled)
    telling = [index for index in lacking if (script.frame(index) & np.uint32(MAGNITUDE)).any()]
    if not (is_always or len(telling) >= _TELLING_ROUNDS):
        return None
    # Beside -0, even the smallest value shows, and so does +0.
    index, shown = min(telling or lacking), []
    zeros = np.full((script.world_size - 1, len(script.results[index])), SIGN, np.uint32)
    focused = replace(script, focus=index)
    survives(world, lambda: shown.append(sums.result_of(world, focused, zeros, in_rank_order=True)))
    if shown and (shown[0] & np.uint32(MAGNITUDE)).any():
        return None
    is_certain = bool(shown) and same(zeros[0], shown[0]) and is_always
    is_certain &= has_real_workers and _has_positive(script.frame(index))
    return Oddity(
        "own-values",
        "rank 0's values in the sum",
        f"from round {lacking[-1] + 1} on, every result is the sum of the workers' values alone",
        "rank 0's values are left out" + ", unless they are all zeros" * (not is_certain),
        "give rank 0 some values other than zero",
        is_certain,
    )


def _has_positive(values: Bits) -> bool:
    """A program whose values are all negative may well hold -0 as rank 0."""
    return bool((floats(values) > 0).any())
