from dataclasses import asdict
from itertools import combinations, product

import pytest

from conformance.cases.coincidence import FACTORS
from conformance.cases.test_combined import table


def missing(rows, names):
    held = {tuple(asdict(row)[name] for name in names) for row in rows}
    return set(product(*(FACTORS[name] for name in names))) - held


@pytest.mark.parametrize(("thorough", "fixed"), [(False, {"call"}), (True, {"call", "size"})])
def test_every_pair_of_values_meets_each_call(thorough, fixed):
    rows = table(thorough)
    for pair in combinations(FACTORS, 2):
        assert missing(rows, sorted({*pair, *fixed})) == set()


def test_the_default_table_is_near_the_smallest_possible():
    least = len(FACTORS["call"]) * len(FACTORS["size"]) * len(FACTORS["coalesced"])
    assert least <= len(table(False)) < 1.5 * least
