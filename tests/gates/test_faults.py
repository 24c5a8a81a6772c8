"""Each planted fault against its own rule: the quick part of `mutants`, for measuring coverage."""

import pytest

from conformance.implementations.mutants.registry import all_mutants
from tests.command import run_command


@pytest.mark.parametrize(
    "mutant", [it for it in all_mutants().values() if it.rule], ids=lambda it: it.name
)
def test_the_fault_gets_its_cause(tmp_path, mutant):
    flags = ["--strict", "-x", "--timeout=3", "--case", mutant.rule]
    finished = run_command(tmp_path, "run", mutant.implementation.name, *flags)
    assert finished.problems[0]["diagnosis"] == mutant.cause
