"""Covering tables hold every combination that they promise, in few rows."""

from dataclasses import asdict
from itertools import combinations, product

from conformance.cases.coincidence import FACTORS
from conformance.cases.covering import covering_table, pairs_with, simpler_rows
from conformance.cases.test_combined import table

SMALL = {"a": "12", "b": "123", "c": "1234", "d": "12"}


def missing(rows, names):
    """Return the combinations of these factors' values that no row holds."""
    held = {tuple(asdict(row)[name] for name in names) for row in rows}
    return set(product(*(FACTORS[name] for name in names))) - held


def test_any_table_holds_every_pair_in_few_rows():
    rows = covering_table(SMALL, pairs_with(list(SMALL)))
    for first, second in combinations(SMALL, 2):
        assert {(row[first], row[second]) for row in rows} == set(
            product(SMALL[first], SMALL[second])
        )
    assert len(rows) <= 14


def test_a_simpler_row_has_one_more_factor_at_its_first_value():
    assert simpler_rows(SMALL, {"a": "1", "b": "3", "c": "2", "d": "1"}) == [
        {"a": "1", "b": "1", "c": "2", "d": "1"},
        {"a": "1", "b": "3", "c": "1", "d": "1"},
    ]


def test_by_default_every_pair_of_values_meets():
    rows = table(thorough=False)
    for pair in combinations(FACTORS, 2):
        assert missing(rows, pair) == set()
    assert {size for _, size, _ in missing(rows, ["call", "size", "reader"])}.isdisjoint(
        ["large", "huge"]
    )
    assert len(rows) < 80


def test_in_a_thorough_run_every_pair_meets_each_call_and_size():
    for pair in combinations(FACTORS, 2):
        assert missing(table(thorough=True), sorted({*pair, "call", "size"})) == set()
