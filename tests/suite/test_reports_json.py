"""Tests the JSON report and its published schema."""

import json
import platform
import subprocess
import sys
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import get_args

import pytest
from jsonschema import Draft202012Validator

from conformance.model.results import Outcome
from conformance.reports import json_report
from conformance.reports.formats import RENDERERS
from tests.suite.fixtures.captures import Wire, decoded
from tests.suite.fixtures.report_runs import (
    INCOMPLETE_RUNS,
    UNRULY,
    interop_run,
    result,
    run_of,
    unruly_run,
)

SCHEMA = json.loads((files("conformance.reports") / "report.schema.json").read_text())
VALIDATOR = Draft202012Validator(SCHEMA)
# Release 0.1.0 wrote this file. Never regenerate it: it stands for the reports that users keep.
STORED = Path(__file__).parent / "fixtures" / "report-0.1.0.json"


def valid_report(run):
    report = json.loads(json_report.render(run))
    VALIDATOR.validate(report)
    return report


def objects_of(report):
    """Return one object of each kind from a failed interop report, by its schema name."""
    failure = next(case for case in report["cases"] if case["outcome"] == "fail")
    interop = report["interop"]
    return {"report": report, "case": failure, "interop": interop, "cell": interop["cells"][0]}


def test_the_schema_is_a_schema_and_knows_every_outcome():
    Draft202012Validator.check_schema(SCHEMA)
    assert set(SCHEMA["$defs"]["outcome"]["enum"]) == set(get_args(Outcome))


def test_the_schema_describes_every_key():
    run = interop_run(note="a note")
    run.sources, run.reused = {"good": {"origin": "a crate", "sha256": "0" * 64}}, True
    wire = Wire()
    wire.round(wire.world(2), 3)
    run.capture, run.unjudged, run.remarks = decoded(wire).capture, {"a.rule": "why"}, ["a note"]
    report = valid_report(run)
    (world,) = report["capture"]["worlds"]
    of_capture = {"world": world, "rank": world["ranks"][0], "round": world["rounds"][0]}
    for name, written in (objects_of(report) | of_capture).items():
        assert set(written) == set(SCHEMA["$defs"].get(name, SCHEMA)["properties"])


def test_a_stored_report_is_still_valid_and_none_of_its_keys_is_gone():
    stored = json.loads(STORED.read_text())
    VALIDATOR.validate(stored)
    current = objects_of(valid_report(interop_run()))
    for name, old in objects_of(stored).items():
        assert set(old) <= set(current[name])


def test_a_report_of_the_second_release_is_still_valid_and_none_of_its_keys_is_gone():
    stored = json.loads(STORED.with_name("report-0.2.0.json").read_text())
    VALIDATOR.validate(stored)
    current = valid_report(run_of(result("fail"), reused=True))
    assert set(stored) <= set(current)
    assert {key for case in stored["cases"] for key in case} <= set(current["cases"][0])


def test_keys_may_be_added():
    report = valid_report(interop_run())
    for written in objects_of(report).values():
        written["added_later"] = [1]
    assert VALIDATOR.is_valid(report)


@pytest.mark.parametrize(
    ("name", "key"), [("report", "verdict"), ("case", "diagnosis"), ("cell", "at_fault")]
)
def test_a_missing_or_mistyped_key_is_invalid(name, key):
    report = valid_report(interop_run())
    objects_of(report)[name][key] = 7
    assert not VALIDATOR.is_valid(report)
    del objects_of(report)[name][key]
    assert not VALIDATOR.is_valid(report)


@pytest.mark.parametrize("outcome", get_args(Outcome))
def test_a_case_gates_if_it_decides_the_verdict(outcome):
    report = valid_report(run_of(result(outcome, "should"), result("pass")))
    assert report["cases"][0]["gates"] == (report["verdict"] != "pass")


def test_cells_give_the_matrix_and_the_side_at_fault():
    run = interop_run()
    run.results = [
        case_result for case_result in run.results if case_result.case.variant != "bad+all"
    ]
    cells = valid_report(run)["interop"]["cells"]
    assert [
        (cell["coordinator"], cell["worker"], cell["outcome"], cell["at_fault"]) for cell in cells
    ] == [
        ("good", "good", "pass", []),
        ("good", "bad", "fail", ["bad as worker"]),
        ("good", None, "fail", ["bad as worker"]),
        ("bad", "good", "pass", []),
        ("bad", "bad", "fail", ["bad as worker"]),
        ("bad", None, None, []),
    ]
    listed = [case_id for cell in cells for case_id in cell["cases"]]
    assert sorted(listed) == sorted(case_result.case.id for case_result in run.results)


@pytest.mark.parametrize("run", INCOMPLETE_RUNS.values(), ids=INCOMPLETE_RUNS)
def test_an_incomplete_run_is_marked(run):
    assert valid_report(run)["complete"] is False


def test_an_adapters_text_is_kept_except_for_lone_surrogates():
    report = valid_report(unruly_run())
    kept = UNRULY.replace("\ud800", "\\ud800")
    assert report["adapters"] == {kept: kept}
    assert objects_of(report)["case"]["transcript"] == [f"{kept} replies  @error"]


@pytest.mark.parametrize(
    ("arguments", "status", "verdict"),
    [
        (["mutant:averages", "--case", "allreduce.star/coordinator/size-2"], 1, "fail"),
        (["--", "./no-such-adapter"], 2, "error"),
    ],
)
def test_the_command_writes_every_report_and_valid_json(tmp_path, arguments, status, verdict):
    flags = [f"--{name}={name}" for name in RENDERERS]
    command = [sys.executable, "-m", "conformance", "run", *flags, *arguments]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == status, ended.stderr
    report = json.loads((tmp_path / "json").read_text())
    VALIDATOR.validate(report)
    assert report["verdict"] == verdict
    evidence = "divided by the world size" if report["cases"] else "no-such-adapter"
    assert report["suite_version"] == version("tcpreduce")
    assert platform.machine() in report["platform"]
    for name in RENDERERS:
        text = (tmp_path / name).read_text(encoding="utf-8")
        assert all(fact in text for fact in (evidence, report["suite_version"], report["platform"]))
