"""Tests that the `mutants` gate fails when the suite's explanations get worse."""

from dataclasses import replace

import pytest

from conformance.implementations.mutants.registry import all_mutants
from conformance.model.case import Case
from conformance.model.results import CaseResult
from conformance.runner import judge
from conformance.spec.rules import RULES
from conformance.tools.scoring import Score, score, shortfalls
from tests.command import run_command

FAULTS = [mutant for mutant in all_mutants().values() if mutant.rule]


def as_labelled(mutant, **changes):
    """Return the score of a run that reported exactly the mutant's labels, apart from `changes`."""
    case = Case(RULES[mutant.rule], "worker", "any")
    result = CaseResult(case, "fail", diagnosis=mutant.cause, trigger=mutant.trigger)
    return Score(mutant, replace(result, **changes), is_whole_run=True)


def test_the_command_scores_the_first_failure_of_a_whole_run(tmp_path):
    finished = run_command(
        tmp_path, "mutants", "--whole-suite", "big-endian-count", "acknowledges-rank"
    )
    assert finished.status == 0
    assert "2 of 2 faults first fail the rule that they break (2 were" in finished.output
    assert "2 got the right cause, 0 a wrong one" in finished.output


def test_a_mutant_fails_once_its_diagnosis_is_removed(monkeypatch):
    mutant = all_mutants()["averages"]
    assert score(mutant, whole_run=False).is_right
    monkeypatch.setattr(judge, "diagnose", lambda evidence: None)
    assert not score(mutant, whole_run=False).is_right


@pytest.mark.parametrize(
    "change",
    [
        {"diagnosis": "the count is cut to 16 bits, or so"},
        {"trigger": None},
        {"case": Case(RULES["frame.any-length"], "worker", "any")},
    ],
    ids=["cause", "trigger", "rule"],
)
def test_only_the_exact_label_is_right(change):
    mutant = all_mutants()["short-count"]
    assert as_labelled(mutant).is_right
    assert not as_labelled(mutant, **change).is_right


def test_the_rates_have_floors_whatever_the_labels_say():
    assert shortfalls([as_labelled(mutant) for mutant in FAULTS]) == []
    unlabelled = [as_labelled(replace(mutant, cause=None)) for mutant in FAULTS]
    assert all(scored.is_right for scored in unlabelled)
    assert len(shortfalls(unlabelled)) == 2


def test_a_rule_that_catches_no_fault_is_named():
    others = [as_labelled(mutant) for mutant in FAULTS if mutant.rule != "sum.subnormals"]
    assert shortfalls(others) == ["no fault was caught by sum.subnormals"]
