"""How adapter processes end, and how each command reports a bad ending."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from conformance.cases.registry import all_cases
from conformance.config.known_failures import updated_text
from conformance.config.settings import Settings
from conformance.model.ending import CLEAN_EXIT, NO_CHECKER_REPORT, CheckerReport, ProcessEnding
from conformance.model.results import CaseResult
from conformance.runner.judge import Judge
from conformance.runner.planning import exit_patience
from conformance.runner.trial import Trial
from tests.command import A_MUST, A_SHOULD, pytest_session, run_command, script
from tests.probing import rounds

OVERFLOW = "transport.c:36:1: runtime error: signed integer overflow: 1 + 2 cannot be represented"
LEAK = "Direct leak of 4 byte(s) in 1 object(s) allocated from:\n    #0 0x1 in join join.c:7"
ABORT = "==1==ERROR: AddressSanitizer: {} on address 0x1\n    #0 0x1 in recv_frame transport.c:9"
FINDING = f"{NO_CHECKER_REPORT.rule.id}/finding/"
PORT = """
import atexit, os, pathlib, time
from tcpreduce import TcpTransport

def say(text):
    os.write(2, text.encode() + b"\\n")

class Port(TcpTransport):
    def send(self, *arguments):
        {send}
        super().send(*arguments)

    def recv(self, *arguments):
        {recv}
        return super().recv(*arguments)

    def close(self):
        pathlib.Path(f"{{os.getpid()}}.closed").touch()
        super().close()

@atexit.register
def at_exit():
    {at_exit}
    pathlib.Path(f"{{os.getpid()}}.exited").touch()
"""
LEAKS_IN_SEND = {"send": f"atexit.register(say, {LEAK!r})"}


def write_port(folder, send="pass", recv="pass", at_exit="pass"):
    (folder / "port.py").write_text(PORT.format(send=send, recv=recv, at_exit=at_exit))


def run_port(folder, *flags, **parts):
    write_port(folder, **parts)
    return run_command(folder, "run", "--python=port:Port", *flags)


def rerun(folder, problem):
    return run_command(folder, *shlex.split(problem["rerun"])[1:])


def pids(folder, suffix):
    return {int(path.stem) for path in folder.glob(f"*.{suffix}")}


@pytest.mark.parametrize("flags", [["-n1"], ["--reuse"]], ids=str)
def test_every_process_is_closed_and_exits_by_itself(tmp_path, flags):
    """This covers a failed case, a case that ends its process early, and a background case."""
    cases = [A_MUST, "frame.no-extra-bytes/worker/*", "info.worker-world-size"]
    finished = run_port(
        tmp_path, *flags, *(f"--case={case}" for case in cases), send="arguments[1][:1] = 1"
    )
    assert finished.outcomes[A_MUST] == "fail"
    assert pids(tmp_path, "closed")
    assert pids(tmp_path, "closed") <= pids(tmp_path, "exited")
    assert not any(map(psutil.pid_exists, pids(tmp_path, "exited")))


def test_exits_overlap_with_later_cases(tmp_path):
    """The first process cannot exit until the second has sent, so the run must not wait for it."""
    waiting = "[time.sleep(0.01) for _ in iter(lambda: len(os.listdir('sent')) >= 2, True)]"
    (tmp_path / "sent").mkdir()
    send = f"pathlib.Path(f'sent/{{os.getpid()}}').touch(); atexit.register(lambda: {waiting})"
    write_port(tmp_path, send=f"if len(arguments[1]) == 0: {send}")
    flags = ["--python=port:Port", "--strict", "--timeout=60", "--case=frame.empty/*/send"]
    assert run_command(tmp_path, "run", *flags).status == 0
    assert len(list((tmp_path / "sent").iterdir())) == 2


@pytest.mark.parametrize(
    ("at_exit", "diagnosis"),
    [
        ("os._exit(3)", "the adapter exited with status 3 at the end of its input"),
        ("time.sleep(600)", "the adapter does not exit at the end of its input"),
    ],
    ids=["status", "lingers"],
)
def test_an_unclean_exit_is_one_warning(tmp_path, at_exit, diagnosis):
    finished = run_port(tmp_path, "--case=frame.empty", at_exit=at_exit)
    (warning,) = finished.problems
    assert (finished.status, warning["id"], warning["diagnosis"]) == (0, CLEAN_EXIT.id, diagnosis)
    assert not any(map(psutil.pid_exists, pids(tmp_path, "closed")))
    assert "--strict" in warning["rerun"]


@pytest.mark.parametrize(
    ("lingered", "spun", "patience"),
    [
        ("", False, None),
        ("worker", True, None),
        ("hello", False, 0.25),
        ("worker coordinator", True, 0),
    ],
)
def test_only_an_adapter_that_lingers_in_any_role_is_hurried(lingered, spun, patience):
    endings = [
        ProcessEnding("port", "", None, True, (), "", was_spinning=spun, origin=origin)
        for origin in lingered.split()
    ]
    assert exit_patience(endings) == patience


@pytest.mark.parametrize("flags", [["-n1"], ["--reuse"]], ids=str)
def test_a_report_at_the_exit_is_one_cause_that_its_rerun_shows(tmp_path, flags):
    status = "os._exit(23)"
    send = f"atexit.register(lambda: say({LEAK!r}) or {status})"
    finished = run_port(tmp_path, *flags, "--case=frame.empty", "--case=process.no-*", send=send)
    (problem,) = finished.problems
    assert (finished.status, problem["id"]) == (1, f"{FINDING}memory-leak-at-join-c-7")
    assert finished.report["not_run"] == len(all_cases()) - len(finished.outcomes)
    assert [again["diagnosis"] for again in rerun(tmp_path, problem).problems] == [
        problem["diagnosis"]
    ]


def test_a_report_in_the_background_or_of_a_known_failure_still_fails(tmp_path):
    (tmp_path / "known.txt").write_text("frame.empty/*/recv")
    flags = ["--case=frame.empty/*/recv", "--known-failures=known.txt"]
    finished = run_port(tmp_path, *flags, recv=f"say({OVERFLOW!r}); raise OSError")
    assert finished.status == 1
    assert list(finished.outcomes.values()) == ["fail", "known-failure", "known-failure"]


def test_a_listed_finding_excuses_the_cases_that_it_ends_and_no_other_finding(tmp_path):
    flags = ["--case=frame.empty/worker/*", "--known-failures=known.txt"]
    (tmp_path / "known.txt").write_text(f"{FINDING}heap-use-after-free-*")
    recv = f"say({ABORT.format('heap-use-after-free')!r}); os._exit(1)"
    finished = run_port(tmp_path, *flags, recv=recv)
    assert finished.status == 0
    assert {problem["diagnosis"] for problem in finished.problems} == {
        "heap-use-after-free at transport.c:9"
    }
    assert finished.outcomes["frame.empty/worker/recv"] == "known-failure"
    assert run_port(tmp_path, *flags, recv=recv, **LEAKS_IN_SEND).status == 1


@pytest.mark.parametrize(("kind", "status"), [("SEGV", 0), ("heap-buffer-overflow", 1)])
def test_at_a_huge_count_only_an_abort_is_allowed(tmp_path, kind, status):
    case_id = next(
        case.id for case in all_cases() if case.matches("failure.huge-count/worker/recv-*")
    )
    dying = f"say({ABORT.format(kind)!r}); os._exit(1)"
    write_port(tmp_path, recv=f"try: super().recv(*arguments)\n        finally: {dying}")
    assert run_command(tmp_path, "run", "--python=port:Port", "--case", case_id).status == status


def test_a_listed_report_that_was_not_fatal_excuses_no_crash(tmp_path):
    (tmp_path / "known.txt").write_text(f"{FINDING}signed-*")
    flags = ["--case", A_MUST, "--known-failures=known.txt"]
    finished = run_port(tmp_path, *flags, send=f"say({OVERFLOW!r}); os._exit(3)")
    assert (finished.status, finished.outcomes[A_MUST]) == (1, "fail")


def test_every_report_has_the_start_of_a_crash_and_its_end(tmp_path):
    words = "chatter\n" * 500 + "panic: the cause\n" + "a frame\n" * 500 + "the last frame"
    send = f"if len(arguments[1]) > 67: say({words!r}); os._exit(2)"
    reports = {name: tmp_path / name for name in ("json", "junit", "markdown", "html")}
    flags = [word for name, path in reports.items() for word in (f"--{name}", path)]
    finished = run_port(tmp_path, "--case=frame.any-length/worker/1-to-70", *flags, send=send)
    for text in (finished.output, *(path.read_text() for path in reports.values())):
        assert "panic: the cause" in text
        assert "the last frame" in text


def test_x_stops_at_a_finding_and_lf_meets_it_again(tmp_path, monkeypatch):
    monkeypatch.setenv("TCPREDUCE_CACHE_DIR", str(tmp_path / "cache"))
    stopped = run_port(tmp_path, "-x", "--case=frame.*", **LEAKS_IN_SEND)
    assert (stopped.status, "not run" in stopped.output) == (1, True)
    again = run_port(tmp_path, "--lf", **LEAKS_IN_SEND)
    assert (again.status, len(again.outcomes)) == (1, 2)


def settled(listed, *findings):
    """Return the whole-run results, except passes, of a complete run with these findings."""
    judge = Judge(Settings(known_failures=listed))
    for case in all_cases():
        judge.conclude(Trial(CaseResult(case, "pass")))
    reports = tuple(CheckerReport("a checker", kind, "", "") for kind in findings)
    judge.endings.add(ProcessEnding("port", "rank 0", 0, True, reports, "", origin=A_MUST))
    return [result for result in judge.whole_run_results() if result.outcome != "pass"]


@pytest.mark.parametrize(
    ("glob", "findings", "outcomes"),
    [
        ("process.no-checker-report", ["a", "b"], ["known-failure"] * 2),
        (NO_CHECKER_REPORT.id, ["a"], ["known-failure"]),
        ("process.no-checker-report", [], ["unexpected-pass"]),
        ("process.clean-exit", [], ["unexpected-pass"]),
        (f"{FINDING}a", ["b"], ["fail", "unexpected-pass"]),
        (f"{FINDING}data-race-at-a", [], []),
        ("*/*/a", ["a"], ["fail"]),
    ],
)
def test_a_list_of_findings_is_exact(glob, findings, outcomes):
    assert [result.outcome for result in settled([glob], *findings)] == outcomes


def test_a_rewritten_list_has_the_findings_of_this_run():
    (finding,) = settled([], "new")
    ended = replace(finding, case=all_cases()[0], other_rule=NO_CHECKER_REPORT.rule)
    text = updated_text(f"{FINDING}old\n", [finding, ended], "run port")
    assert text.splitlines()[1:] == [f"{FINDING}new  # new"]


def test_soak_and_interop_see_a_report_and_show_the_log(tmp_path, capfd):
    write_port(tmp_path, at_exit=f"say({LEAK!r})")
    (tmp_path / "tcpreduce.toml").write_text("implementations.mine.python = 'port:Port'")
    soak = run_command(tmp_path, "soak", "--episode=0", "-s", "--json=soak.json")
    (first, *_) = json.loads((tmp_path / "soak.json").read_text())["cases"]
    assert (soak.status, first["diagnosis"]) == (1, "memory leak at join.c:7")
    assert "episode 0 rank 0 | Direct leak" in capfd.readouterr().err
    interop = run_command(tmp_path, "interop", "mine", "reference", "--case=frame.values*")
    assert (interop.status, [problem["at_fault"] for problem in interop.problems]) == (
        1,
        [["mine"]],
    )


def test_probe_sees_a_report_and_shows_the_log(tmp_path, capfd):
    program = [script(tmp_path, f"echo '{OVERFLOW}' >&2; exec \"$@\""), *rounds(lengths="1")]
    finished = run_command(tmp_path, "probe", "-s", "--role=worker", "--", *program)
    assert finished.status == 1
    assert [problem["diagnosis"] for problem in finished.problems] == [
        "signed integer overflow at transport.c:36"
    ]
    assert f"rank 1 | {OVERFLOW}" in capfd.readouterr().err


OWN_TESTS = """
def test_reports(world):
    world.worker(1, 2).send([1])
    world.recv(0).result()

def test_reports_in_an_unfinished_call(world):
    world.worker(1, 2)
    assert world.recv(0).is_waiting()
    world.worker(1, 2)

def test_reports_late(world):
    world.worker(1, 2)
    world.send(0, [1]).result()

def test_clean(world):
    world.worker(1, 2)
"""


def test_a_report_fails_its_own_test_or_else_the_session(tmp_path):
    # The process reports its leak only after the last test has created this file.
    late = "[time.sleep(0.01) for _ in iter(lambda: os.path.exists('over'), True)]"
    send = f"if len(arguments[1]) == 1: atexit.register(lambda: {late} and say({LEAK!r}))"
    write_port(tmp_path, recv=f"say({OVERFLOW!r})", send=send)
    (tmp_path / "test_own.py").write_text(OWN_TESTS + "    open('over', 'w').close()\n")
    flags = ["--tcpreduce-python=port:Port", "--tcpreduce-timeout=60", "--junitxml=out.xml"]
    finished = pytest_session(tmp_path, "-p", "conformance.plugin", *flags)
    assert (finished.returncode, "3 failed, 2 passed" in finished.stdout) == (1, True)
    assert "FAILED test_own.py::test_reports - Failed: Undefined" in finished.stdout
    assert "rank 1 of test_own.py::test_reports_late" in (tmp_path / "out.xml").read_text()


def test_a_class_is_measured_from_a_relative_configuration(tmp_path):
    write_port(tmp_path)
    (tmp_path / "rc").write_text("[run]\nparallel = true\ninclude = port.py\n")
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith("COVERAGE_")
    }

    def python(*words, **more):
        finished = subprocess.run(
            [sys.executable, "-m", *words],
            cwd=tmp_path,
            env=variables | more,
            capture_output=True,
            text=True,
            check=True,
        )
        return finished.stdout + finished.stderr

    flags = ["--python=port:Port", "-n1", "--case", A_SHOULD]
    assert "Error" not in python("conformance", "run", *flags, COVERAGE_PROCESS_START="rc")
    python("coverage", "combine")
    assert "port.py" in python("coverage", "report", "--fail-under=60")
