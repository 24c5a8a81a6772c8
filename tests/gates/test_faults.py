"""Planted faults against their own rules: the quick part of `mutants`, for measuring coverage."""

import pytest

from conformance.implementations.mutants.registry import all_mutants
from conformance.runner.scoring import score

# Each takes many seconds, and reaches little that the others do not.
SLOW = ("time.long-wait", "time.old-connection", "history.long-life", "growth.over-calls")
FAULTS = [mutant for mutant in all_mutants().values() if mutant.rule not in (None, *SLOW)]


@pytest.mark.parametrize("mutant", FAULTS, ids=lambda mutant: mutant.name)
def test_the_fault_gets_its_cause(mutant):
    scored = score(mutant, whole_run=False)
    assert scored.is_right, (scored.cause, scored.trigger)
