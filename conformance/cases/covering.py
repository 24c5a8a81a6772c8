"""Covering tables: few rows, among which every combination of a few factors' values occurs."""

import random
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations, product

Row = dict[str, str]


def covering_table(
    factors: Mapping[str, Sequence[str]], groups: Iterable[Sequence[str]]
) -> list[Row]:
    """For each group of factors, the rows hold every combination of their values.

    Each row starts from a missing combination. Its other values are chosen one at a time, to
    complete as many more as they can.
    """
    largest_first = sorted(map(tuple, groups), key=len, reverse=True)
    missing = {
        (group, values): None
        for group in largest_first
        for values in product(*(factors[name] for name in group))
    }
    # Ties are broken by a fixed sequence, which spreads them and is the same in every Python.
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
    """Each has one more factor at its first value, which is the simplest."""
    return [row | {name: values[0]} for name, values in factors.items() if row[name] != values[0]]


def pairs_with(names: Sequence[str], fixed: Sequence[str] = ()) -> list[tuple[str, ...]]:
    """Each pair of these factors, together with the fixed ones."""
    return [(*fixed, *pair) for pair in combinations(names, 2)]
