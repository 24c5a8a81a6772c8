"""Diagnoses of a wrong sum: try each known way of summing, and see which one gives it."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from conformance.diagnosis.values import (
    DIVIDED,
    FLUSHED,
    LEAST_EVIDENCE,
    SAMPLE,
    diagnose_special,
    diagnose_values,
    evidence_in,
)
from conformance.diagnosis.wire import only
from conformance.spec.arrays import (
    INFINITY,
    MAGNITUDE,
    SIGN,
    SMALLEST_NORMAL,
    Bits,
    bits,
    differences,
    floats,
    is_subnormal,
    same,
)
from conformance.spec.oracle import rank_order_sum

ANOTHER_ORDER = "not summed in rank order"
ANOTHER_ROUNDING = "not summed in float32 in rank order"
# Roundings differ by a bit or two, so two ways of summing often agree on a few elements.
_LEAST_ROUNDING_EVIDENCE = 8
_LARGEST_PERMUTED_WORLD = 5
_WIDEST_VECTOR = 64


@dataclass(frozen=True)
class Circumstances:
    """What the case controlled. Orders are of worker ranks; None is unknown."""

    arrival: Sequence[int] | None = None
    connect_order: Sequence[int] | None = None
    last_sum: Bits | None = None


def diagnose_sum(inputs: Sequence[Bits], seen: Bits, circumstances: Circumstances) -> str | None:
    total = rank_order_sum(inputs)
    if len(seen) != len(total):
        return None
    wrong = differences(total, seen, any_nan=True)
    if not wrong.size:
        return None
    with np.errstate(all="ignore"):
        if same(_flushing_sum(inputs), seen):
            return FLUSHED
        if special := diagnose_special(total[wrong], seen[wrong]):
            # A wider accumulator also keeps a sum finite that should overflow on the way.
            return ANOTHER_ROUNDING if same(_double_sum(inputs), seen) else special
        # Zeros and infinities absorb, so only ordinary values tell the other ways apart.
        telling = wrong[np.all([_is_ordinary(values[wrong]) for values in inputs], axis=0)]
        if tail := _diagnose_tail(inputs[0], seen, telling):
            return tail
        is_rounding = telling.size == wrong.size and _is_rounding(inputs, seen, wrong[:SAMPLE])
        evidence = evidence_in(*(values[telling] for values in inputs))
        if evidence < LEAST_EVIDENCE:
            return ANOTHER_ROUNDING if is_rounding else None
        sample = np.union1d(telling[:SAMPLE], np.arange(min(len(seen), SAMPLE)))
        sampled = [values[sample] for values in inputs]
        last_sum = circumstances.last_sum
        if last_sum is not None:
            last_sum = last_sum[sample] if len(last_sum) >= len(seen) else None
        if cause := only(list(_other_terms(sampled, seen[sample], last_sum))):
            return cause
        enough = evidence >= _LEAST_ROUNDING_EVIDENCE
        if enough and (cause := _other_rounding(sampled, seen[sample], circumstances)):
            return cause
    return ANOTHER_ROUNDING if is_rounding else diagnose_values(total, seen)


def _is_ordinary(values: Bits) -> NDArray[np.bool_]:
    magnitude = values & np.uint32(MAGNITUDE)
    return (magnitude >= SMALLEST_NORMAL) & (magnitude < INFINITY)


def _is_rounding(inputs: Sequence[Bits], seen: Bits, wrong: NDArray[np.intp]) -> bool:
    """Whether each error is as small as rounding makes them, and far smaller than any term."""
    terms = np.array([floats(values[wrong]) for values in inputs], dtype=np.float64)
    error = np.abs(terms.sum(axis=0) - floats(seen[wrong]))
    bound = 2.0**-24 * len(inputs) * np.abs(terms).sum(axis=0)
    # Two terms give one sum in any order and any precision.
    return len(inputs) > 2 and bool(np.all((error <= bound) & (bound < np.abs(terms).min(axis=0))))


def _double_sum(inputs: Sequence[Bits]) -> Bits:
    return bits(sum((floats(values).astype(np.float64) for values in inputs), start=-0.0))


def _flushing_sum(inputs: Sequence[Bits]) -> Bits:
    def flushed(values: Bits) -> Bits:
        return np.where(is_subnormal(values), values & np.uint32(SIGN), values)

    total = flushed(inputs[0])
    for values in inputs[1:]:
        total = flushed(rank_order_sum([total, flushed(values)]))
    return total


def _diagnose_tail(own: Bits, seen: Bits, wrong: NDArray[np.intp]) -> str | None:
    if wrong.size and wrong[0] > 0 and same(own[wrong[0] :], seen[wrong[0] :]):
        is_noise = evidence_in(own) > len(own[:SAMPLE]) / 2
        return "the last elements are not summed" if is_noise else None
    return None


def _other_terms(inputs: list[Bits], seen: Bits, last_sum: Bits | None) -> Iterator[str]:
    """Causes that change what is added, far beyond any rounding."""
    exact = np.array([floats(values) for values in inputs], dtype=np.float64)
    total, tolerance = exact.sum(axis=0), 1e-6 * np.abs(exact).sum(axis=0)
    size = len(inputs)
    if np.all(np.abs(total - floats(seen)) <= tolerance):
        return
    candidates = {
        DIVIDED: total / size,
        "the workers' values are subtracted": 2 * exact[0] - total,
    }
    # Where one rank holds every largest value, passing on its array would look the same.
    if len(set(exact.argmax(axis=0))) > 1:
        candidates["the largest value is taken instead of the sum"] = exact.max(axis=0)
    for rank in range(size):
        candidates[f"rank {rank} was counted twice"] = total + exact[rank]
        # In a pair, replacing the sum or skipping a short array would look the same.
        if size > 2 or (rank == 1 and len(seen) > _WIDEST_VECTOR):
            candidates[f"rank {rank} was left out"] = total - exact[rank]
    if size > 2:
        candidates["each worker's values replace the sum instead of adding to it"] = exact[-1]
    if last_sum is not None:
        candidates["the previous round's sum is added in"] = total + floats(last_sum)
        candidates["the previous round's sum is sent again"] = floats(last_sum).astype(np.float64)
    for cause, candidate in candidates.items():
        if np.all(np.abs(candidate - floats(seen)) <= tolerance):
            yield cause


def _other_rounding(inputs: list[Bits], seen: Bits, circumstances: Circumstances) -> str | None:
    def gives_it(order: Sequence[int]) -> bool:
        return same(rank_order_sum([inputs[rank] for rank in order]), seen)

    if same(_double_sum(inputs), seen):
        return "accumulated in float64"
    if len(inputs) > 3 and same(_kahan_sum(inputs), seen):
        return "summed with Kahan compensation"
    if len(inputs) > 3 and same(_tree_sum(inputs), seen):
        return "summed in pairs, as a tree"
    workers = list(range(1, len(inputs)))
    arrival, connect_order = circumstances.arrival, circumstances.connect_order
    # Cases send in rank order first, so a fixed order cannot pose as the order of arrival.
    if arrival and list(arrival) != workers and gives_it([0, *arrival]):
        return "summed in arrival order"
    named = {
        "the coordinator's values are added last": [*workers, 0],
        "summed in reverse rank order": [*workers[::-1], 0],
        "the workers are added in reverse order": [0, *workers[::-1]],
        "summed in the order of connecting": [0, *(connect_order or workers)],
    }
    causes = [cause for cause, order in named.items() if gives_it(order)]
    if arrival and len(inputs) > 3 and (cause := only(causes)):
        return cause
    is_small = len(inputs) <= _LARGEST_PERMUTED_WORLD
    if causes or (is_small and any(map(gives_it, itertools.permutations(range(len(inputs)))))):
        return ANOTHER_ORDER
    return None


def _kahan_sum(inputs: Sequence[Bits]) -> Bits:
    total = floats(inputs[0])
    lost = np.zeros_like(total)
    for values in inputs[1:]:
        term = floats(values) - lost
        total, before = total + term, total
        lost = (total - before) - term
    return bits(total)


def _tree_sum(inputs: Sequence[Bits]) -> Bits:
    while len(inputs) > 1:
        inputs = [rank_order_sum(inputs[i : i + 2]) for i in range(0, len(inputs), 2)]
    return inputs[0]
