"""Tests every built-in port in one soak of mixed worlds."""

from conformance.implementations.builtin import BUILT_IN, RECIPES
from tests.command import run_command
from tests.support import require_program


def test_every_language_survives_a_short_mixed_soak(tmp_path):
    for recipe in RECIPES.values():
        require_program(recipe.tool)
    finished = run_command(tmp_path, "soak", *BUILT_IN, "--seconds=20", "--json=the-report.json")
    assert (finished.status, finished.report["complete"]) == (0, True), finished.output
    # The original breaks some `should` rules among scripted peers. No other port may break any.
    blamed = {(case["level"], *case["at_fault"]) for case in finished.problems}
    assert blamed <= {("should", "rust")}, finished.output
    assert " of 20 s: " in finished.output
