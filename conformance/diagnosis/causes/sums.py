"""Causes of a wrong sum. Each test applies its mistake to the ranks' inputs, and compares."""

from collections.abc import Sequence
from itertools import permutations

import numpy as np
from numpy.typing import NDArray

from conformance.diagnosis.cause import Causes
from conformance.diagnosis.comparison import Comparison, is_ordinary
from conformance.spec.arrays import SIGN, Bits, bits, floats, is_nan, is_subnormal, same
from conformance.spec.oracle import rank_order_sum

# SPECIAL_SUMS mishandle subnormals, infinities or NaNs. TERMS add the wrong terms. ROUNDINGS add
# the right terms in another order or precision. SOME_ROUNDING has vaguer texts, for when no single
# cause in ROUNDINGS fits.
SPECIAL_SUMS = Causes[Comparison]()
TERMS = Causes[Comparison]()
ROUNDINGS = Causes[Comparison]()
SOME_ROUNDING = Causes[Comparison]()

Numbers = NDArray[np.float64]

# Roundings differ by a bit or two, so two ways of summing often agree on a few elements.
_LEAST_ROUNDING_EVIDENCE = 8
_LARGEST_PERMUTED_WORLD = 5


def _terms(comparison: Comparison) -> Numbers:
    """Return the sampled inputs as float64, with a row for each rank."""
    return np.array([comparison.numbers(values) for values in comparison.addends])


def _fitting(comparison: Comparison, candidates: Numbers) -> list[int]:
    """Return the indices of the rows that equal the port's sampled values, up to rounding."""
    tolerance = 2.0**-23 * len(comparison.addends) * np.abs(_terms(comparison)).sum(axis=0)
    is_close = np.abs(np.atleast_2d(candidates) - comparison.numbers(comparison.seen)) <= tolerance
    return [int(row) for row in np.flatnonzero(is_close.all(axis=1))]


def _rank_name(comparison: Comparison, rank: int) -> str:
    """Name a rank. Saying "the last rank" gives one mistake the same text in any world size."""
    return "the last rank" if rank == len(comparison.addends) - 1 else f"rank {rank}"


def _only_fitting_rank(comparison: Comparison, candidates: Numbers) -> dict[str, str]:
    ranks = _fitting(comparison, candidates)
    return {"rank": _rank_name(comparison, ranks[0])} if len(ranks) == 1 else {}


def _order_fits(comparison: Comparison, order: Sequence[int]) -> bool:
    """True if summing the ranks in this order gives the port's wrong elements exactly."""
    return same(
        rank_order_sum([comparison.addends[rank][comparison.wrong] for rank in order]),
        comparison.seen[comparison.wrong],
    )


def _double_sum(addends: Sequence[Bits]) -> Bits:
    return bits(sum((floats(values).astype(np.float64) for values in addends), start=-0.0))


def _is_permuted(comparison: Comparison) -> bool:
    size = len(comparison.addends)
    orders = permutations(range(size)) if size <= _LARGEST_PERMUTED_WORLD else []
    return any(_order_fits(comparison, order) for order in orders)


def is_misrounded(comparison: Comparison) -> bool:
    """True if the port added the right terms, but in another order or precision."""
    if not (
        comparison.addends
        and comparison.wrong.size
        and len(comparison.seen) == len(comparison.expected)
    ):
        return False
    if _is_permuted(comparison) or same(_double_sum(comparison.addends), comparison.seen):
        return True
    wrong = comparison.wrong[:512]
    terms = np.array([floats(values[wrong]) for values in comparison.addends], dtype=np.float64)
    error = np.abs(terms.sum(axis=0) - floats(comparison.seen[wrong]))
    is_small = error <= 2.0**-23 * (len(terms) - 1) * np.abs(terms).sum(axis=0)
    return bool(is_small.all() and is_ordinary(comparison.seen[wrong]).any())


@SPECIAL_SUMS.add("subnormals are flushed to zero", "sum.subnormals")
def flushing_sum(comparison: Comparison) -> object:
    def flush(values: Bits) -> Bits:
        return np.where(is_subnormal(values), values & np.uint32(SIGN), values)

    addends = [values[comparison.wrong] for values in comparison.addends]
    total = flush(addends[0])
    for values in addends[1:]:
        total = flush(rank_order_sum([total, flush(values)]))
    inputs_only = [
        rank_order_sum([*addends[:kept], *map(flush, addends[kept:])]) for kept in (0, 1)
    ]
    seen = floats(comparison.seen[comparison.wrong])
    is_only_a_sign = np.array_equal(seen, floats(comparison.expected[comparison.wrong]))
    return not is_only_a_sign and any(
        np.array_equal(floats(candidate), seen) for candidate in [total, *inputs_only]
    )


@SPECIAL_SUMS.add("infinities or NaNs are left out of the sum", "sum.non-finite")
def non_finite_skipped(comparison: Comparison) -> object:
    addends = [values[comparison.wrong] for values in comparison.addends]
    for is_skipped in (is_nan, lambda values: ~np.isfinite(floats(values))):
        has_any = any(is_skipped(values).any() for values in addends)
        kept = [np.where(is_skipped(values), np.uint32(0), values) for values in addends]
        for inputs in (kept, [addends[0], *kept[1:]]):
            if has_any and same(rank_order_sum(inputs), comparison.seen[comparison.wrong]):
                return True
    return False


@SPECIAL_SUMS.add("a sum that overflows stays finite", "sum.non-finite")
def saturating_sum(comparison: Comparison) -> object:
    expected = floats(comparison.expected[comparison.wrong])
    seen = floats(comparison.seen[comparison.wrong])
    is_largest = np.abs(seen) == np.finfo(np.float32).max
    is_sanitised = (np.isnan(expected) & (seen == 0)).any()
    return (
        not (np.isfinite(expected).any() or is_sanitised or is_misrounded(comparison))
        and is_largest.any()
    )


@TERMS.add("{which} are not summed")
def not_summed(comparison: Comparison) -> object:
    which = comparison.wrong_part
    return (
        comparison.matches(comparison.addends[0]) and which != "the elements" and {"which": which}
    )


@TERMS.add("the coordinator sends its own values instead of the sum", "allreduce.star")
def own_values_sent(comparison: Comparison) -> object:
    return comparison.matches(comparison.addends[0]) and comparison.wrong_part == "the elements"


@TERMS.add("the values of {rank} are sent instead of the sum", "allreduce.star")
def one_rank_sent(comparison: Comparison) -> object:
    ranks = [
        rank
        for rank, values in enumerate(comparison.addends)
        if rank and comparison.matches(values)
    ]
    return ranks and {"rank": _rank_name(comparison, ranks[0])}


@TERMS.add("{rank} was left out{where}", "allreduce.star")
def left_out(comparison: Comparison) -> object:
    terms = _terms(comparison)
    if len(terms) == 2 and not_summed(comparison):
        return False
    where = "" if comparison.wrong_part == "the elements" else f" of {comparison.wrong_part}"
    rank = _only_fitting_rank(comparison, terms.sum(axis=0) - terms)
    return rank and {**rank, "where": where}


@TERMS.add("{rank} was counted twice", "allreduce.star")
def counted_twice(comparison: Comparison) -> object:
    terms = _terms(comparison)
    return _only_fitting_rank(comparison, terms.sum(axis=0) + terms)


@TERMS.add("the ranks above {rank} were left out")
def high_ranks_left_out(comparison: Comparison) -> object:
    ranks = _fitting(comparison, _terms(comparison).cumsum(axis=0)[1:-2])
    return ranks and {"rank": ranks[0] + 1}


@TERMS.add("one rank's values were added in place of another's")
def rank_replaced(comparison: Comparison) -> object:
    terms = _terms(comparison)
    if comparison.distinct < 3 or len(terms) < 3:
        return False
    # A large world has too many pairs of ranks to try, so pick the pair by the first element.
    misses = np.abs(
        terms[:, :1] - terms[:, 0] - (comparison.numbers(comparison.seen) - terms.sum(axis=0))[0]
    )
    added, missing = np.unravel_index(misses.argmin(), misses.shape)
    return _fitting(comparison, terms.sum(axis=0) + terms[added] - terms[missing])


@TERMS.add(
    "each worker's values are added to the coordinator's alone, not to the running sum",
    "allreduce.star",
)
def no_running_sum(comparison: Comparison) -> object:
    terms = _terms(comparison)
    return len(terms) > 2 and _fitting(comparison, terms[0] + terms[-1])


@TERMS.add("the workers' values are subtracted", "allreduce.star")
def subtracted(comparison: Comparison) -> object:
    terms = _terms(comparison)
    return _fitting(comparison, 2 * terms[0] - terms.sum(axis=0))


@TERMS.add("the largest value is taken instead of the sum", "allreduce.star")
def maximum(comparison: Comparison) -> object:
    terms = _terms(comparison)
    return len(set(terms.argmax(axis=0))) > 1 and _fitting(comparison, terms.max(axis=0))


@TERMS.add("large values are clipped before they are added", "sum.float32")
def inputs_clipped(comparison: Comparison) -> object:
    if comparison.wrong_part != "large values":
        return False
    terms, seen = _terms(comparison), comparison.numbers(comparison.seen)
    # Estimate the limit from the smallest wrong elements, where rounding hides it least. There, the
    # clipped terms add up to a small multiple of the limit.
    nearest = np.abs(terms).max(axis=0).argsort()[:24]
    for kept in (0, 1):
        added = np.abs(seen - terms[:kept].sum(axis=0))[nearest]
        for limit in np.outer(added[added > 0], 1 / np.arange(1, 4)).flat:
            if _fitting(
                comparison, terms[:kept].sum(axis=0) + terms[kept:].clip(-limit, limit).sum(axis=0)
            ):
                return True
    return False


@TERMS.add("values of an earlier round are added in", "allreduce.any-sequence")
def stale_term(comparison: Comparison) -> object:
    terms = _terms(comparison)
    total = terms.sum(axis=0)
    earlier = [
        comparison.numbers(values)
        for values in comparison.earlier[-40:]
        if len(values) > comparison.sample[-1]
    ]
    return any(_fitting(comparison, np.array([total, *(total - terms)]) + old) for old in earlier)


def _has_enough_evidence(comparison: Comparison, ranks: int = 3) -> bool:
    return comparison.distinct >= _LEAST_ROUNDING_EVIDENCE and len(comparison.addends) >= ranks


def _is_summed_in(comparison: Comparison, order: Sequence[int]) -> bool:
    """True if summing in this order gives the port's result, and the order of arrival is known.

    Frames that race can arrive in any order, so the port might only have summed them as they came.
    """
    return (
        bool(comparison.arrival)
        and _has_enough_evidence(comparison, 4)
        and _order_fits(comparison, order)
    )


@ROUNDINGS.add("accumulated in float64", "sum.float32")
def double_precision(comparison: Comparison) -> object:
    return _has_enough_evidence(comparison) and same(
        _double_sum(comparison.addends), comparison.seen
    )


@ROUNDINGS.add("summed with Kahan compensation", "sum.float32")
def kahan(comparison: Comparison) -> object:
    total = floats(comparison.addends[0])
    lost = np.zeros_like(total)
    for values in comparison.addends[1:]:
        term = floats(values) - lost
        total, before = total + term, total
        lost = (total - before) - term
    return _has_enough_evidence(comparison, 4) and any(
        same(bits(candidate), comparison.seen) for candidate in (total, total - lost)
    )


@ROUNDINGS.add("sums are rounded towards zero", "sum.float32")
def truncating(comparison: Comparison) -> object:
    total = floats(comparison.addends[0])
    for values in comparison.addends[1:]:
        exact = total.astype(np.float64) + floats(values)
        total = exact.astype(np.float32)
        total = np.where(abs(total) > abs(exact), np.nextafter(total, np.float32(0)), total)
    return _has_enough_evidence(comparison, 2) and same(bits(total), comparison.seen)


@ROUNDINGS.add("summed in pairs, as a tree", "sum.rank-order")
def tree(comparison: Comparison) -> object:
    def in_pairs(inputs: Sequence[Bits]) -> Bits:
        pairs = [rank_order_sum(inputs[start : start + 2]) for start in range(0, len(inputs), 2)]
        return in_pairs(pairs) if len(pairs) > 1 else pairs[0]

    def in_halves(inputs: Sequence[Bits], bias: int) -> Bits:
        if len(inputs) == 1:
            return rank_order_sum(inputs)
        middle = (len(inputs) + bias) // 2
        return rank_order_sum([in_halves(inputs[:middle], bias), in_halves(inputs[middle:], bias)])

    addends = comparison.addends
    trees = [in_pairs(addends), in_halves(addends, 0), in_halves(addends, 1)]
    return _has_enough_evidence(comparison, 4) and any(
        same(total, comparison.seen) for total in trees
    )


@ROUNDINGS.add("summed in groups of {size}, whose subtotals are then added", "sum.rank-order")
def in_groups(comparison: Comparison) -> object:
    if not _has_enough_evidence(comparison):
        return False
    addends = [values[comparison.sample] for values in comparison.addends]

    def total(size: int, first: int) -> Bits:
        starts = range(first, len(addends), size)
        subtotals = [rank_order_sum(addends[start : start + size]) for start in starts]
        return rank_order_sum([*addends[:first], *subtotals])

    for size in (4, 8, 16, 32, 64, 128):
        # The coordinator's values may be in the first group, stand alone, or have the first group
        # added straight to them.
        firsts = (0, 1, size + 1) if size < len(addends) - 1 else ()
        if any(same(total(size, first), comparison.seen[comparison.sample]) for first in firsts):
            return {"size": size}
    return False


@ROUNDINGS.add("summed in arrival order", "sum.rank-order")
def arrival_order(comparison: Comparison) -> object:
    return _is_summed_in(comparison, [0, *comparison.arrival])


@ROUNDINGS.add("summed in the order of connecting", "sum.rank-order")
def connect_order(comparison: Comparison) -> object:
    return _is_summed_in(comparison, [0, *comparison.connect_order])


@ROUNDINGS.add("the coordinator's values are added last", "sum.rank-order")
def own_last(comparison: Comparison) -> object:
    return _is_summed_in(comparison, [*range(1, len(comparison.addends)), 0])


@ROUNDINGS.add("summed in reverse rank order", "sum.rank-order")
def reverse_order(comparison: Comparison) -> object:
    return _is_summed_in(comparison, range(len(comparison.addends))[::-1])


@ROUNDINGS.add("the workers are added in reverse order", "sum.rank-order")
def workers_reversed(comparison: Comparison) -> object:
    return _is_summed_in(comparison, [0, *range(len(comparison.addends) - 1, 0, -1)])


@SOME_ROUNDING.add("not summed in rank order", "sum.rank-order")
def another_order(comparison: Comparison) -> object:
    return _has_enough_evidence(comparison) and _is_permuted(comparison)


@SOME_ROUNDING.add("not summed in float32 in rank order")
def another_rounding(comparison: Comparison) -> object:
    """True if each error is well below the smallest term, so that no term can have been dropped."""
    error = np.abs(comparison.numbers(comparison.seen) - comparison.numbers(comparison.expected))
    return comparison.sample.size and (error < np.abs(_terms(comparison)).min(axis=0) / 2).all()
