"""Infers faults in rank 0's own values, which are never on the wire, from a plain run's results."""

from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from conformance.harness.program_world import ProgramWorld
from conformance.spec.arrays import MAGNITUDE, SIGN, Bits, floats, same
from conformance.spec.oracle import rank_order_sum
from conformance.tools.probe import sums
from conformance.tools.probe.script import EARLY_ROUNDS, Script
from conformance.tools.probe.trials import survives

# A correct rank 0 may add only zeros in a few rounds, such as those that gather a count. So its
# values are reported as missing only from all rounds, or from at least this many.
_LEAST_LACKING_ROUNDS = 4


@dataclass(frozen=True)
class Oddity:
    """A sign of a fault. Unless `is_certain`, a correct program could show it too."""

    variant: str
    expected: str
    seen: str
    diagnosis: str
    hint: str
    is_certain: bool


def wild_results(script: Script, *, has_real_workers: bool) -> Oddity | None:
    """Return an oddity if a result is huge or not finite, which hides whether the sum is right."""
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
    # Training that diverges stops, recovers, or spoils the workers' values too. So results that
    # stay NaN while the workers' values stay small are a certain fault.
    last = reversed(script.filled)
    lost = list(takewhile(lambda index: np.isnan(floats(script.results[index])).all(), last))
    are_small = all(sums.is_swamped(values).all() for row in script.rounds for values in row)
    if not (has_real_workers and are_small and len(lost) >= EARLY_ROUNDS):
        return oddity
    seen = f"every element is NaN from round {lost[-1] + 1} on, while the workers' values are not"
    return replace(oddity, seen=seen, diagnosis="the results turn to NaN", is_certain=True)


def left_out(world: ProgramWorld, script: Script, *, has_real_workers: bool) -> Oddity | None:
    """Return an oddity if the run ends in results that are the sum of the workers' values alone."""

    def lacks_own_values(index: int) -> bool:
        result, workers = script.results[index], rank_order_sum(script.rounds[index])
        return bool(np.array_equal(floats(result), floats(workers)))

    lacking = list(takewhile(lacks_own_values, reversed(script.filled)))
    is_always = len(lacking) == len(script.filled)
    nonzero = [index for index in lacking if (script.frame(index) & np.uint32(MAGNITUDE)).any()]
    if not (is_always or len(nonzero) >= _LEAST_LACKING_ROUNDS):
        return None
    # If the workers send -0, the result is exactly rank 0's values, even tiny ones or +0.
    index = min(nonzero or lacking)
    shown: list[Bits] = []
    zeros = np.full((script.world_size - 1, len(script.results[index])), SIGN, np.uint32)
    focused = replace(script, focus=index)

    def send_zeros() -> None:
        shown.append(sums.result_of(world, focused, zeros, in_rank_order=True))

    survives(world, send_zeros)
    if shown and (shown[0] & np.uint32(MAGNITUDE)).any():
        return None
    # A program whose values are all negative may really hold -0 as rank 0.
    has_positive_values = has_real_workers and bool((floats(script.frame(index)) > 0).any())
    is_certain = is_always and has_positive_values and bool(shown) and same(zeros[0], shown[0])
    caveat = "" if is_certain else ", unless they are all zeros"
    return Oddity(
        "own-values",
        "rank 0's values in the sum",
        f"from round {lacking[-1] + 1} on, every result is the sum of the workers' values alone",
        f"rank 0's values are left out{caveat}",
        "give rank 0 some values other than zero",
        is_certain,
    )
