from dataclasses import asdict
from itertools import combinations, product

from conformance.cases.coincidence import FACTORS
from conformance.cases.test_combined import table


def missing(rows, names):
    held = {tuple(asdict(row)[name] for name in names) for row in rows}
    return set(product(*(FACTORS[name] for name in names))) - held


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
