"""Builds covering tables: a few rows that hold every combination of some factors' values."""

import random
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations, product

Row = dict[str, str]


def covering_table(
    factors: Mapping[str, Sequence[str]], groups: Iterable[Sequence[str]]
) -> list[Row]:
    """Return rows that hold every combination of values for each group of factors.

    Each row starts from a missing combination. Its other values are chosen greedily, one at a time,
    to cover as many more missing combinations as possible.
    """
    largest_first = sorted(map(tuple, groups), key=len, reverse=True)
    missing = {
        (group, values): None
        for group in largest_first
        for values in product(*(factors[name] for name in group))
    }
    # A seeded generator breaks ties. It spreads the choices, and is the same in every Python.
    ties, rows = random.Random(0), []

    def held_by(row: Row) -> list[tuple[tuple[str, ...], tuple[str, ...]]]:
        whole = [group for group in largest_first if all(name in row for name in group)]
        return [(group, tuple(row[name] for name in group)) for group in whole]

    def gain(row: Row) -> float:
        return sum(combination in missing for combination in held_by(row)) + ties.random()

    while missing:
        group, values = next(iter(missing))
        row = dict(zip(group, values, strict=True))
        for name in [name for name in factors if name not in row]:
            row = max(({**row, name: value} for value in factors[name]), key=gain)
        for combination in held_by(row):
            missing.pop(combination, None)
        rows.append(row)
    return rows


def simpler_rows(factors: Mapping[str, Sequence[str]], row: Row) -> list[Row]:
    """Return each row that differs from `row` by setting one factor to its simplest value."""
    return [row | {name: values[0]} for name, values in factors.items() if row[name] != values[0]]


def pairs_with(names: Sequence[str], fixed: Sequence[str] = ()) -> list[tuple[str, ...]]:
    """Return a group for each pair of `names`. Every group also includes the `fixed` factors."""
    return [(*fixed, *pair) for pair in combinations(names, 2)]
