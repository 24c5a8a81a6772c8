"""Wrong sums that are a known function of the ranks' inputs."""

from collections.abc import Sequence
from itertools import permutations

import numpy as np
from numpy.typing import NDArray

from conformance.diagnosis.cause import Causes
from conformance.diagnosis.comparison import Comparison, is_ordinary
from conformance.spec.arrays import SIGN, Bits, bits, floats, is_nan, is_subnormal, same
from conformance.spec.oracle import rank_order_sum

# Causes that change special values; what is added; how it is rounded; and that, less precisely.
SPECIAL_SUMS = Causes[Comparison]()
TERMS = Causes[Comparison]()
ROUNDINGS = Causes[Comparison]()
SOME_ROUNDING = Causes[Comparison]()

Numbers = NDArray[np.float64]

# Roundings differ by a bit or two, so two ways of summing often agree on a few elements.
_LEAST_ROUNDING_EVIDENCE = 8
_LARGEST_PERMUTED_WORLD = 5


def _terms(c: Comparison) -> Numbers:
    return np.array([c.numbers(values) for values in c.arrays.addends])


def _fitting(c: Comparison, candidates: Numbers) -> list[int]:
    """Which rows are the sampled wrong elements, give or take any rounding."""
    tolerance = 2.0**-23 * len(c.arrays.addends) * np.abs(_terms(c)).sum(axis=0)
    is_close = np.abs(np.atleast_2d(candidates) - c.numbers(c.seen)) <= tolerance
    return [int(row) for row in np.flatnonzero(is_close.all(axis=1))]


def _name(c: Comparison, rank: int) -> str:
    """The last rank has one name, so that one mistake has one text in worlds of any size."""
    return "the last rank" if rank == len(c.arrays.addends) - 1 else f"rank {rank}"


def _one_rank(c: Comparison, candidates: Numbers) -> dict[str, str]:
    ranks = _fitting(c, candidates)
    return {"rank": _name(c, ranks[0])} if len(ranks) == 1 else {}


def _gives_it(c: Comparison, order: Sequence[int]) -> bool:
    return same(
        rank_order_sum([c.arrays.addends[rank][c.wrong] for rank in order]), c.seen[c.wrong]
    )


def _double_sum(addends: Sequence[Bits]) -> Bits:
    return bits(sum((floats(values).astype(np.float64) for values in addends), start=-0.0))


def _is_permuted(c: Comparison) -> bool:
    size = len(c.arrays.addends)
    orders = permutations(range(size)) if size <= _LARGEST_PERMUTED_WORLD else []
    return any(_gives_it(c, order) for order in orders)


def is_misrounded(c: Comparison) -> bool:
    """Whether the right terms were added, in another order or precision."""
    if not (c.arrays.addends and c.wrong.size and len(c.seen) == len(c.expected)):
        return False
    if _is_permuted(c) or same(_double_sum(c.arrays.addends), c.seen):
        return True
    wrong = c.wrong[:512]
    terms = np.array([floats(values[wrong]) for values in c.arrays.addends], dtype=np.float64)
    error = np.abs(terms.sum(axis=0) - floats(c.seen[wrong]))
    is_small = error <= 2.0**-23 * (len(terms) - 1) * np.abs(terms).sum(axis=0)
    return bool(is_small.all() and is_ordinary(c.seen[wrong]).any())


@SPECIAL_SUMS.add("subnormals are flushed to zero", "sum.subnormals")
def flushing_sum(c: Comparison) -> object:
    def flush(values: Bits) -> Bits:
        return np.where(is_subnormal(values), values & np.uint32(SIGN), values)

    addends = [values[c.wrong] for values in c.arrays.addends]
    total = flush(addends[0])
    for values in addends[1:]:
        total = flush(rank_order_sum([total, flush(values)]))
    inputs_only = [
        rank_order_sum([*addends[:kept], *map(flush, addends[kept:])]) for kept in (0, 1)
    ]
    seen = floats(c.seen[c.wrong])
    is_only_a_sign = np.array_equal(seen, floats(c.expected[c.wrong]))
    return not is_only_a_sign and any(
        np.array_equal(floats(it), seen) for it in [total, *inputs_only]
    )


@SPECIAL_SUMS.add("infinities or NaNs are left out of the sum", "sum.non-finite")
def non_finite_skipped(c: Comparison) -> object:
    addends = [values[c.wrong] for values in c.arrays.addends]
    for is_skipped in (is_nan, lambda values: ~np.isfinite(floats(values))):
        kept = [np.where(is_skipped(values), np.uint32(0), values) for values in addends]
        for inputs in (kept, [addends[0], *kept[1:]]):
            if any(is_skipped(values).any() for values in addends) and same(
                rank_order_sum(inputs), c.seen[c.wrong]
            ):
                return True
    return False


@SPECIAL_SUMS.add("a sum that overflows stays finite", "sum.non-finite")
def saturating_sum(c: Comparison) -> object:
    expected, seen = floats(c.expected[c.wrong]), floats(c.seen[c.wrong])
    is_largest = np.abs(seen) == np.finfo(np.float32).max
    is_sanitised = (np.isnan(expected) & (seen == 0)).any()
    return (
        not (np.isfinite(expected).any() or is_sanitised or is_misrounded(c)) and is_largest.any()
    )


@TERMS.add("{which} are not summed")
def not_summed(c: Comparison) -> object:
    which = c.which
    return c.matches(c.arrays.addends[0]) and which != "the elements" and {"which": which}


@TERMS.add("the coordinator sends its own values instead of the sum", "allreduce.star")
def own_values_sent(c: Comparison) -> object:
    return c.matches(c.arrays.addends[0]) and c.which == "the elements"


@TERMS.add("the values of {rank} are sent instead of the sum", "allreduce.star")
def one_rank_sent(c: Comparison) -> object:
    ranks = [rank for rank, values in enumerate(c.arrays.addends) if rank and c.matches(values)]
    return ranks and {"rank": _name(c, ranks[0])}


@TERMS.add("{rank} was left out{where}", "allreduce.star")
def left_out(c: Comparison) -> object:
    terms = _terms(c)
    if len(terms) == 2 and not_summed(c):
        return False
    where = "" if c.which == "the elements" else f" of {c.which}"
    rank = _one_rank(c, terms.sum(axis=0) - terms)
    return rank and {**rank, "where": where}


@TERMS.add("{rank} was counted twice", "allreduce.star")
def counted_twice(c: Comparison) -> object:
    terms = _terms(c)
    return _one_rank(c, terms.sum(axis=0) + terms)


@TERMS.add("the ranks above {rank} were left out")
def high_ranks_left_out(c: Comparison) -> object:
    ranks = _fitting(c, _terms(c).cumsum(axis=0)[1:-2])
    return ranks and {"rank": ranks[0] + 1}


@TERMS.add("one rank's values were added in place of another's")
def rank_replaced(c: Comparison) -> object:
    terms = _terms(c)
    if c.distinct < 3 or len(terms) < 3:
        return False
    # One element narrows down the pairs, of which a large world has too many to try in full.
    misses = np.abs(terms[:, :1] - terms[:, 0] - (c.numbers(c.seen) - terms.sum(axis=0))[0])
    added, missing = np.unravel_index(misses.argmin(), misses.shape)
    return _fitting(c, terms.sum(axis=0) + terms[added] - terms[missing])


@TERMS.add(
    "each worker's values are added to the coordinator's alone, not to the running sum",
    "allreduce.star",
)
def no_running_sum(c: Comparison) -> object:
    terms = _terms(c)
    return len(terms) > 2 and _fitting(c, terms[0] + terms[-1])


@TERMS.add("the workers' values are subtracted", "allreduce.star")
def subtracted(c: Comparison) -> object:
    terms = _terms(c)
    return _fitting(c, 2 * terms[0] - terms.sum(axis=0))


@TERMS.add("the largest value is taken instead of the sum", "allreduce.star")
def maximum(c: Comparison) -> object:
    terms = _terms(c)
    return len(set(terms.argmax(axis=0))) > 1 and _fitting(c, terms.max(axis=0))


@TERMS.add("large values are clipped before they are added", "sum.float32")
def inputs_clipped(c: Comparison) -> object:
    if c.which != "large values":
        return False
    terms, seen = _terms(c), c.numbers(c.seen)
    # Just beyond the limit, rounding does not hide it: what is added is a small multiple of it.
    nearest = np.abs(terms).max(axis=0).argsort()[:24]
    for kept in (0, 1):
        added = np.abs(seen - terms[:kept].sum(axis=0))[nearest]
        for limit in np.outer(added[added > 0], 1 / np.arange(1, 4)).flat:
            if _fitting(c, terms[:kept].sum(axis=0) + terms[kept:].clip(-limit, limit).sum(axis=0)):
                return True
    return False


@TERMS.add("values of an earlier round are added in", "allreduce.any-sequence")
def stale_term(c: Comparison) -> object:
    terms = _terms(c)
    total = terms.sum(axis=0)
    earlier = [c.numbers(values) for values in c.earlier[-40:] if len(values) > c.sample[-1]]
    return any(_fitting(c, np.array([total, *(total - terms)]) + old) for old in earlier)


def _is_enough(c: Comparison, ranks: int = 3) -> bool:
    return c.distinct >= _LEAST_ROUNDING_EVIDENCE and len(c.arrays.addends) >= ranks


def _is_order(c: Comparison, order: Sequence[int]) -> bool:
    """Only where the frames came one by one, since a race can give any order."""
    return bool(c.arrival) and _is_enough(c, 4) and _gives_it(c, order)


@ROUNDINGS.add("accumulated in float64", "sum.float32")
def double_precision(c: Comparison) -> object:
    return _is_enough(c) and same(_double_sum(c.arrays.addends), c.seen)


@ROUNDINGS.add("summed with Kahan compensation", "sum.float32")
def kahan(c: Comparison) -> object:
    total = floats(c.arrays.addends[0])
    lost = np.zeros_like(total)
    for values in c.arrays.addends[1:]:
        term = floats(values) - lost
        total, before = total + term, total
        lost = (total - before) - term
    return _is_enough(c, 4) and any(same(bits(it), c.seen) for it in (total, total - lost))


@ROUNDINGS.add("sums are rounded towards zero", "sum.float32")
def truncating(c: Comparison) -> object:
    total = floats(c.arrays.addends[0])
    for values in c.arrays.addends[1:]:
        exact = total.astype(np.float64) + floats(values)
        total = exact.astype(np.float32)
        total = np.where(abs(total) > abs(exact), np.nextafter(total, np.float32(0)), total)
    return _is_enough(c, 2) and same(bits(total), c.seen)


@ROUNDINGS.add("summed in pairs, as a tree", "sum.rank-order")
def tree(c: Comparison) -> object:
    def in_pairs(inputs: Sequence[Bits]) -> Bits:
        pairs = [rank_order_sum(inputs[start : start + 2]) for start in range(0, len(inputs), 2)]
        return in_pairs(pairs) if len(pairs) > 1 else pairs[0]

    def in_halves(inputs: Sequence[Bits], bias: int) -> Bits:
        if len(inputs) == 1:
            return rank_order_sum(inputs)
        middle = (len(inputs) + bias) // 2
        return rank_order_sum([in_halves(inputs[:middle], bias), in_halves(inputs[middle:], bias)])

    addends = c.arrays.addends
    trees = [in_pairs(addends), in_halves(addends, 0), in_halves(addends, 1)]
    return _is_enough(c, 4) and any(same(total, c.seen) for total in trees)


@ROUNDINGS.add("summed in groups of {size}, whose subtotals are then added", "sum.rank-order")
def in_groups(c: Comparison) -> object:
    if not _is_enough(c):
        return False
    addends = [values[c.sample] for values in c.arrays.addends]

    def total(size: int, first: int) -> Bits:
        starts = range(first, len(addends), size)
        subtotals = [rank_order_sum(addends[start : start + size]) for start in starts]
        return rank_order_sum([*addends[:first], *subtotals])

    for size in (4, 8, 16, 32, 64, 128):
        # The first group may hold the coordinator's values, or be added straight to them.
        firsts = (0, 1, size + 1) if size < len(addends) - 1 else ()
        if any(same(total(size, first), c.seen[c.sample]) for first in firsts):
            return {"size": size}
    return False


@ROUNDINGS.add("summed in arrival order", "sum.rank-order")
def arrival_order(c: Comparison) -> object:
    return _is_order(c, [0, *c.arrival])


@ROUNDINGS.add("summed in the order of connecting", "sum.rank-order")
def connect_order(c: Comparison) -> object:
    return _is_order(c, [0, *c.connect_order])


@ROUNDINGS.add("the coordinator's values are added last", "sum.rank-order")
def own_last(c: Comparison) -> object:
    return _is_order(c, [*range(1, len(c.arrays.addends)), 0])


@ROUNDINGS.add("summed in reverse rank order", "sum.rank-order")
def reverse_order(c: Comparison) -> object:
    return _is_order(c, range(len(c.arrays.addends))[::-1])


@ROUNDINGS.add("the workers are added in reverse order", "sum.rank-order")
def workers_reversed(c: Comparison) -> object:
    return _is_order(c, [0, *range(len(c.arrays.addends) - 1, 0, -1)])


@SOME_ROUNDING.add("not summed in rank order", "sum.rank-order")
def another_order(c: Comparison) -> object:
    return _is_enough(c) and _is_permuted(c)


@SOME_ROUNDING.add("not summed in float32 in rank order")
def another_rounding(c: Comparison) -> object:
    """Unless a whole term is as small as the error, and so may have been dropped."""
    error = np.abs(c.numbers(c.seen) - c.numbers(c.expected))
    return c.sample.size and (error < np.abs(_terms(c)).min(axis=0) / 2).all()
