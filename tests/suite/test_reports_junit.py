"""Tests the JUnit report, as a CI system's parser reads it."""

import re
from typing import get_args
from xml.etree import ElementTree

import pytest
from junitparser import Error, Failure, JUnitXml, Skipped

from conformance.model.results import Outcome
from conformance.reports import junit
from tests.suite.fixtures.report_runs import (
    EVENTS,
    INCOMPLETE_RUNS,
    UNRULY_SHOWN,
    result,
    run_of,
    unruly_run,
)


def parse(run):
    return JUnitXml.fromstring(junit.render(run).encode())


def details(run):
    return {case.name: case.result for suite in parse(run) for case in suite}


def status_shown(run):
    kinds = {type(detail) for found in details(run).values() for detail in found}
    return 2 if Error in kinds else int(Failure in kinds)


def properties(run):
    return {fact.name: fact.value for fact in next(iter(parse(run))).properties()}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("level", ["must", "should"])
@pytest.mark.parametrize("outcome", get_args(Outcome))
def test_the_report_agrees_with_the_exit_status(outcome, level, strict):
    run = run_of(result("pass", variant="other"), result(outcome, level), strict=strict)
    assert status_shown(run) == run.exit_status


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (run_of(), "no case ran"),
        (run_of(error="the adapter cannot start"), "the adapter cannot start"),
        (run_of(result("pass"), error="interrupted"), "interrupted"),
    ],
)
def test_a_run_without_a_verdict_is_an_error(run, reason):
    [error] = details(run)["run/verdict"]
    assert (type(error), error.message) == (Error, f"no verdict: {reason}")


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (result("fail", "should"), "warning: why one is fail"),
        (result("known-failure", diagnosis="old"), "known-failure: old: why one is known-failure"),
        (result("skipped", message="no IPv6"), "skipped: no IPv6"),
    ],
)
def test_what_does_not_gate_is_skipped_with_its_reason(case, message):
    [skipped] = details(run_of(case))[case.case.id]
    assert (type(skipped), skipped.message) == (Skipped, message)


def test_a_failure_carries_its_evidence():
    case = result("fail", kind="hang", events=EVENTS, rerun="again --now")
    [failure] = details(run_of(case))[case.case.id]
    assert failure.type == "hang"
    for evidence in (case.case.rule.text, "^^ byte 5 is wrong", "again --now"):
        assert evidence in failure.text


def test_the_totals_count_the_cases():
    outcomes = ["pass", "fail", "fail", "error", "skipped", "known-failure"]
    results = [result(outcome, variant=f"v{index}") for index, outcome in enumerate(outcomes)]
    report = parse(run_of(*results, result("fail", "should")))
    assert (report.tests, report.failures, report.errors) == (7, 2, 1)
    assert sum(suite.skipped for suite in report) == 3


@pytest.mark.parametrize("run", INCOMPLETE_RUNS.values(), ids=INCOMPLETE_RUNS)
def test_an_incomplete_run_is_marked(run):
    assert details(run)["run/complete"][0].message.startswith("incomplete: ")
    assert properties(run)["complete"] == "false"
    assert status_shown(run) == run.exit_status


def test_a_complete_run_has_only_its_own_cases():
    case = result("pass")
    assert details(run_of(case)) == {case.case.id: []}
    assert properties(run_of(case))["complete"] == "true"


def test_an_implementation_that_was_left_out_is_skipped():
    [skipped] = details(run_of(result("pass"), left_out={"go": "no compiler"}))["run/go"]
    assert (type(skipped), skipped.message) == (Skipped, "left out: no compiler")


def test_an_adapters_text_stays_text():
    run = unruly_run()
    assert properties(run)["implementation"] == UNRULY_SHOWN
    assert properties(run)[f"adapter.{UNRULY_SHOWN}"] == UNRULY_SHOWN
    assert details(run)["run/verdict"][0].text == UNRULY_SHOWN
    messages = {detail.message for found in details(run).values() for detail in found}
    assert f"fail: {UNRULY_SHOWN}: {UNRULY_SHOWN}: {UNRULY_SHOWN}" in messages


COUNTS = {"tests", "failures", "errors"}
DETAILS = {"skipped", "failure", "error"}
# This is a subset of Jenkins xUnit's junit-10.xsd. Each element maps to its required attributes,
# optional attributes and allowed children.
JENKINS = {
    "testsuites": (set(), {"name", "time", *COUNTS}, {"testsuite"}),
    "testsuite": ({"name", *COUNTS}, {"time", "skipped"}, {"properties", "testcase"}),
    "properties": (set(), set(), {"property"}),
    "property": ({"name", "value"}, set(), set()),
    "testcase": ({"name"}, {"classname", "time"}, {"system-out", *DETAILS}),
    "system-out": (set(), set(), set()),
    **{tag: (set(), {"type", "message"}, set()) for tag in DETAILS},
}


def test_jenkins_accepts_every_element():
    run = unruly_run()
    run.results.append(result("pass", note="tolerated"))
    elements = list(ElementTree.fromstring(junit.render(run)).iter())
    assert {element.tag for element in elements} == set(JENKINS)
    for element in elements:
        required, optional, children = JENKINS[element.tag]
        assert required <= set(element.attrib) <= required | optional
        assert {child.tag for child in element} <= children
        assert re.fullmatch(r"\d+\.\d{3}", element.get("time", "0.000"))
