"""Tests the `soak` command."""

import json
import os
import shlex
import signal
import subprocess
import sys
from contextlib import suppress

import jsonschema
import psutil
import pytest

from conformance.cli import main
from conformance.config.settings import Settings
from conformance.implementations.mutants.registry import all_mutants
from conformance.model.results import Run
from conformance.runner import keeping
from conformance.scenario.parsing import parse
from conformance.tools.soak import session
from conformance.tools.soak.episodes import Episode
from tests.command import COMMAND, ROOT, run_command
from tests.suite import odd_ports

SCHEMA = json.loads((ROOT / "conformance/reports/report.schema.json").read_text())
# This runs the command with a long search, which a busy machine cannot cut short.
UNHURRIED = """
from conformance.cli import main
from conformance.runner import keeping

keeping.SEARCH_SECONDS = 120
raise SystemExit(main())
"""


def soak(folder, *arguments):
    flags = ["--json=the-report.json", "--timeout=30", *arguments]
    finished = run_command(folder, "soak", *flags, command=[sys.executable, "-P", "-c", UNHURRIED])
    jsonschema.validate(finished.report, SCHEMA)
    return finished


def test_a_failure_has_its_cause_and_scenario_in_every_report_and_can_be_replayed(tmp_path):
    reports = ["--junit=r.xml", "--markdown=r.md", "--html=r.html"]
    finished = soak(tmp_path, "mutant:worker-adds-result", "--seed=3", *reports)
    [case] = finished.report["cases"]
    mutant = all_mutants()["worker-adds-result"]
    assert (finished.status, case["rule"], case["diagnosis"]) == (1, mutant.rule, mutant.cause)
    assert case["scenario"] == "world 2, port is every rank\n0..1 allreduce 1\n"
    for name in ("r.xml", "r.md", "r.html"):
        assert "0..1 allreduce 1" in (tmp_path / name).read_text()
    assert "--episode=" in case["rerun"]
    again = soak(tmp_path, *shlex.split(case["rerun"])[2:])
    assert (again.status, again.problems[0]["scenario"]) == (1, case["scenario"])


def test_in_a_mixed_world_the_saved_file_is_for_the_port_at_fault(tmp_path):
    names = ["reference", "mutant:worker-adds-result"]
    [case] = soak(tmp_path, *names, "--save-failures=kept").problems
    assert case["at_fault"] == names[1:]
    _, *rerun = shlex.split(case["rerun"])
    assert rerun[:3] == ["run", names[1], "--scenario"]
    assert run_command(tmp_path, *rerun).status == 1


@pytest.mark.parametrize(
    ("port", "strict", "status", "level"),
    [
        (odd_ports.implementation(odd_ports.FailsAfterAStop), False, 0, "should"),
        (odd_ports.implementation(odd_ports.FailsAfterAStop), True, 1, "should"),
        # This port fails without the stop too.
        (all_mutants()["remembers-first-length"].implementation, False, 1, "must"),
    ],
)
def test_an_error_that_needs_a_stop_gates_only_if_strict(monkeypatch, port, strict, status, level):
    text = """
        world 2, port is every rank
        0 to 1 at byte 0: stop 1 for 0.01 s
        0..1 allreduce 40
        0..1 allreduce 2
    """
    monkeypatch.setattr(
        session, "generate", lambda *_: Episode("episode 0", parse(text), (port,), 0)
    )
    monkeypatch.setattr(keeping, "SEARCH_SECONDS", 0)
    run, settings = Run(port.name, strict=strict), Settings([port], timeout=30, trigger_seconds=0)
    session.Soak(settings, run, lambda text: None).play(0, 0, lambda: None)
    [problem] = [result for result in run.results if result.is_problem]
    assert (run.exit_status, problem.rule.level) == (status, level)


def test_an_implementation_that_had_no_turn_gets_no_verdict(tmp_path):
    # Only one episode is played, and its world has at most 12 ranks.
    names = [f"mutant:{name}" for name, mutant in all_mutants().items() if not mutant.rule][:13]
    finished = soak(tmp_path, *names, "--seconds=1e-9")
    assert (finished.status, finished.report["verdict"]) == (2, "error")
    assert "finished no all-reduce" in finished.output


def test_an_interrupt_writes_the_report_and_leaves_no_process(tmp_path):
    with subprocess.Popen(
        [*COMMAND, "soak", "--seconds=1000", "--timeout=30", "--json=report.json"],
        cwd=tmp_path,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        family, has_stopped_rank = [], False
        while not has_stopped_rank:
            with suppress(subprocess.TimeoutExpired):
                pytest.fail(f"the soak ended by itself with status {run.wait(0.02)}")
            with suppress(psutil.Error):
                family = psutil.Process(run.pid).children(recursive=True)
                has_stopped_rank = any(child.status() == psutil.STATUS_STOPPED for child in family)
        os.killpg(run.pid, signal.SIGINT)
    report = json.loads((tmp_path / "report.json").read_text())
    jsonschema.validate(report, SCHEMA)
    assert (run.returncode, report["error"], report["complete"]) == (2, "interrupted", False)
    for process in psutil.wait_procs(family, timeout=3)[1]:
        # Where nothing reaps orphans, they stay as zombies.
        with suppress(psutil.NoSuchProcess):
            assert process.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    "flag",
    [
        *(f"--seconds={text}" for text in ("0", "-1", "nan", "inf", "soon", "")),
        *("--seed=1.5", "--episode=-1"),
    ],
)
def test_a_bad_number_is_refused_in_one_line(capsys, monkeypatch, flag):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert main(["soak", flag]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(f"error: {flag.partition('=')[0]} takes")
