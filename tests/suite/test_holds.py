"""The cases that mostly wait run together, in a process of their own."""

import json
import signal
import subprocess
from contextlib import contextmanager

import psutil
import pytest

from tests.command import A_MUST, COMMAND, run_command, script
from tests.suite.test_cleanup import wait_for

# It notes its process id once it is asked to wait for a listener or a worker, and waits.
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
    """A run whose holds are all under way, and their adapters."""
    flags = [f"-n{workers}", "--json=report.json", "--timeout=60"]
    command = [*COMMAND, "run", *flags, *(f"--case={it}" for it in HOLDS)]
    waiting = folder / "waiting"
    waiting.touch()
    with subprocess.Popen(
        [*command, "--", script(folder, WAITING)],
        cwd=folder,
        stdout=subprocess.DEVNULL,
        # A shell starts background jobs with this ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        assert wait_for(lambda: len(waiting.read_text().split()) == len(HOLDS))
        yield run, [psutil.Process(int(pid)) for pid in waiting.read_text().split()]


@pytest.mark.parametrize("workers", [0, 2])
def test_holds_run_at_the_same_time_and_end_with_the_run(tmp_path, workers):
    with held_run(tmp_path, workers) as (run, adapters):
        assert len({it.ppid() for it in adapters}) == 1
        run.send_signal(signal.SIGINT)
        assert run.wait() == 2
    assert not any(it.is_running() for it in adapters)


def test_holds_whose_process_dies_give_no_verdict(tmp_path):
    with held_run(tmp_path, 2) as (run, adapters):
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
    case = "time.idle/worker/after-join"
    (tmp_path / "known.txt").write_text("time.idle\n")
    flags = ["-n2", "--case", case, "--known-failures=known.txt"]
    finished = run_command(tmp_path, "run", "mutant:big-endian-rank", *flags)
    assert (finished.status, finished.outcomes) == (0, {case: "known-failure"})
