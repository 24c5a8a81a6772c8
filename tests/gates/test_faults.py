"""Each planted fault against its own rule: the quick part of `mutants`, for measuring coverage."""

import pytest

from conformance.implementations.mutants.registry import all_mutants
from conformance.runner.scoring import score

FAULTS = [mutant for mutant in all_mutants().values() if mutant.rule]


@pytest.mark.parametrize("mutant", FAULTS, ids=lambda mutant: mutant.name)
def test_the_fault_gets_its_cause(mutant):
    scored = score(mutant, whole_run=False)
    assert scored.is_right, (scored.cause, scored.trigger)
