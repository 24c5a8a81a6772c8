"""The cases that may wait for long run together, in a process of their own."""

import json
import signal
import subprocess
from contextlib import contextmanager

import psutil
import pytest

from conformance.cases.registry import all_cases
from conformance.config.settings import Settings
from conformance.implementations.mutants.registry import all_mutants
from conformance.runner.background import BackgroundProcess, background_cases
from tests.command import A_MUST, A_SHOULD, COMMAND, run_command, script
from tests.suite.test_cleanup import wait_for

# When this adapter is asked to join, it writes its process id to a file and never replies.
WAITING = """
while read -r verb address size; do
    case $verb/$size in
        hello/*) echo "@ok 1 waiting" ;;
        coordinator/3|"worker/1 2") echo $$ >> waiting ;;
        *) echo "@error no" ;;
    esac
done
"""
HOLDS = ["join.nobody-listening/worker/held", "deadline.default/coordinator/join"]


@contextmanager
def held_run(folder, workers):
    """Start a run of HOLDS. Yield its process and its adapters once they are all waiting."""
    flags = [f"-n{workers}", "--json=report.json", "--timeout=60"]
    command = [*COMMAND, "run", *flags, *(f"--case={case}" for case in HOLDS)]
    waiting = folder / "waiting"
    waiting.touch()
    with subprocess.Popen(
        [*command, "--", script(folder, WAITING)],
        cwd=folder,
        stdout=subprocess.DEVNULL,
        # A shell starts background jobs with SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        assert wait_for(lambda: len(waiting.read_text().split()) == len(HOLDS))
        yield run, [psutil.Process(int(pid)) for pid in waiting.read_text().split()]


@pytest.mark.parametrize("workers", [0, 2])
def test_holds_run_at_the_same_time_and_end_with_the_run(tmp_path, workers):
    with held_run(tmp_path, workers) as (run, adapters):
        assert len({adapter.ppid() for adapter in adapters}) == 1
        run.send_signal(signal.SIGINT)
        assert run.wait() == 2
    assert not any(adapter.is_running() for adapter in adapters)


def test_holds_whose_process_dies_give_no_verdict(tmp_path):
    with held_run(tmp_path, 1) as (run, adapters):
        adapters[0].parent().kill()
        assert run.wait() == 2
    cases = json.loads((tmp_path / "report.json").read_text())["cases"]
    assert {case["id"]: case["outcome"] for case in cases} == dict.fromkeys(HOLDS, "error")


def test_a_run_that_stops_at_a_failure_leaves_its_holds_out(tmp_path):
    flags = ["-x", "--case=time.*", "--case", A_MUST]
    assert run_command(tmp_path, "run", "mutant:big-endian-values", *flags).outcomes == {
        A_MUST: "fail"
    }


def test_a_known_failure_may_be_a_hold(tmp_path):
    cases = ["time.idle/worker/after-join", "frame.empty/worker/send"]
    (tmp_path / "known.txt").write_text("time.idle\nframe.empty\n")
    flags = ["-n1", *(f"--case={case}" for case in cases), "--known-failures=known.txt"]
    finished = run_command(tmp_path, "run", "mutant:big-endian-rank", *flags)
    assert (finished.status, finished.outcomes) == (0, dict.fromkeys(cases, "known-failure"))


A_HOLD = HOLDS[0]
LISTED = "frame.empty/worker/send"
CASES = {case.id: case for case in all_cases()}


@pytest.mark.parametrize(
    ("settings", "stops_early", "chosen"),
    [
        ({}, False, [*HOLDS, A_SHOULD]),
        ({"strict": True}, False, [*HOLDS, A_SHOULD]),
        ({}, True, [*HOLDS, A_SHOULD]),
        ({"strict": True}, True, HOLDS),
        ({"known_failures": [LISTED]}, False, [*HOLDS, A_SHOULD, LISTED]),
        ({"known_failures": [LISTED], "shows_log": True}, False, HOLDS),
        ({"refusal": "there is no port"}, False, []),
    ],
)
def test_a_case_goes_to_the_background_if_a_hang_would_not_end_the_run(
    settings, stops_early, chosen
):
    cases = [CASES[case_id] for case_id in (*HOLDS, A_MUST, A_SHOULD, LISTED)]
    assert [
        case.id for case in background_cases(cases, Settings(**settings), stops_early)
    ] == chosen


def test_a_lone_case_needs_no_other_process():
    assert background_cases([CASES[A_HOLD], CASES[A_MUST]], Settings(), False) == []


# Each large round waits until four processes are in one, so the cases pass only if they overlap.
MEETS_THE_OTHERS = """
import os, pathlib, time
from tcpreduce import TcpTransport

class Port(TcpTransport):
    def allreduce_sum(self, data):
        if self.world_size >= 10:
            pathlib.Path(f"{os.getpid()}.waits").touch()
            while len(list(pathlib.Path().glob("*.waits"))) < 4:
                time.sleep(0.1)
        super().allreduce_sum(data)
"""


def test_should_cases_wait_side_by_side_even_with_one_worker(tmp_path):
    (tmp_path / "port.py").write_text(MEETS_THE_OTHERS)
    cases = "--case=failure.noticed-promptly/*/rank-*-of-70-*"
    finished = run_command(tmp_path, "run", "--python=port:Port", "-n0", "--timeout=30", cases)
    assert list(finished.outcomes.values()) == ["pass"] * 4


@pytest.mark.parametrize("flags", [["-n2"], ["--reuse", "--strict"]], ids=" ".join)
def test_hangs_in_the_background_keep_their_evidence_and_use_up_no_budget(tmp_path, flags):
    cases = "--case=failure.noticed-promptly/*/*-short"
    mutant = all_mutants()["reads-in-turn"]
    finished = run_command(tmp_path, "run", f"mutant:{mutant.name}", "--timeout=1", cases, *flags)
    assert [(case["kind"], case["diagnosis"]) for case in finished.problems] == [
        ("hang", mutant.cause)
    ] * 5
    assert finished.status == (1 if "--strict" in flags else 0)
    assert all(case["transcript"] for case in finished.problems)


def test_a_run_stops_at_a_basic_failure_although_the_background_has_failed_too(tmp_path):
    cases = ["--case=info.worker-world-size", "--case=join.rank-little-endian/worker/*"]
    finished = run_command(tmp_path, "run", "mutant:big-endian-rank", "-x", *cases)
    assert [case["rule"] for case in finished.report["cases"]] == ["join.rank-little-endian"]


def test_workers_get_the_trials_that_ended_before_they_started(tmp_path, monkeypatch):
    class AlreadyDone(BackgroundProcess):
        def __init__(self, cases, settings, workers, trials, on_bad_end):
            super().__init__(cases, settings, workers, trials, on_bad_end)
            for case in cases:
                trials.wait_for(case)

    monkeypatch.setattr("conformance.runner.controller.BackgroundProcess", AlreadyDone)
    finished = run_command(tmp_path, "run", "-n2", "--case=join.duplicate-rank/*/?")
    assert list(finished.outcomes.values()) == ["pass"] * 2


def test_python_start_up_output_is_not_mistaken_for_a_trial(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('Welcome')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    finished = run_command(tmp_path, "run", "-n0", "--case=join.duplicate-rank/*/?")
    assert list(finished.outcomes.values()) == ["pass"] * 2
