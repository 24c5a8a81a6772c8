"""The `soak` command, as a user runs it."""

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
from conformance.implementations.mutants.registry import all_mutants
from tests.command import COMMAND, ROOT, run_command

SCHEMA = json.loads((ROOT / "conformance/reports/report.schema.json").read_text())
# The command, but a busy machine cannot cut its search for a shorter history short.
UNHURRIED = """
from conformance.cli import main
from conformance.tools.soak import session

session._SHRINK_SECONDS = 120
raise SystemExit(main())
"""


def soak(folder, *arguments):
    flags = ["--json=the-report.json", "--timeout=30", *arguments]
    finished = run_command(folder, "soak", *flags, command=[sys.executable, "-P", "-c", UNHURRIED])
    jsonschema.validate(finished.report, SCHEMA)
    return finished


def test_a_failure_has_its_history_in_every_report_and_a_command_that_replays_it(tmp_path):
    reports = ["--junit=r.xml", "--markdown=r.md", "--html=r.html"]
    finished = soak(tmp_path, "mutant:worker-adds-result", "--seed=3", *reports)
    [case] = finished.report["cases"]
    assert (finished.status, case["rule"]) == (1, "allreduce.real-processes")
    assert case["example"].splitlines()[1:] == ["step 0: join", "step 1: allreduce of length 1"]
    for name in ("r.xml", "r.md", "r.html"):
        assert "step 1: allreduce of length 1" in (tmp_path / name).read_text()
    assert "--episode=" in case["rerun"]
    again = soak(tmp_path, *shlex.split(case["rerun"])[2:])
    assert (again.status, again.problems[0]["example"]) == (1, case["example"])


def test_an_implementation_that_had_no_turn_gets_no_verdict(tmp_path):
    # One episode is played, and a world has at most 12 ranks.
    names = [f"mutant:{name}" for name, it in all_mutants().items() if not it.rule][:13]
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
                pytest.fail(f"it ended by itself with {run.wait(0.02)}")
            with suppress(psutil.Error):
                family = psutil.Process(run.pid).children(recursive=True)
                has_stopped_rank = any(it.status() == psutil.STATUS_STOPPED for it in family)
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
        *(f"--seconds={it}" for it in ("0", "-1", "nan", "inf", "soon", "")),
        *("--seed=1.5", "--episode=-1"),
    ],
)
def test_a_bad_number_is_refused_in_one_line(capsys, monkeypatch, flag):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert main(["soak", flag]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(f"error: {flag.partition('=')[0]} takes")
