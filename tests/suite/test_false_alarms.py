"""What the host, a wrapper or the user does to a run is never blamed on the port."""

import resource
import shlex
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from conformance.cases.registry import all_cases
from conformance.config.file import from_command
from conformance.config.settings import Settings
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.implementations.builtin import REFERENCE
from conformance.model.errors import NoVerdictError
from conformance.runner.planning import make_plan
from conformance.runner.trial import run_trial
from conformance.system import activity, leases, limits, reaper
from tests.command import A_MUST, COMMAND, greeting_then, mutant_command, refusal_of, run_command

CASES = {case.id: case for case in all_cases()}
HUGE_COUNT = "failure.huge-count/worker/recv-ffffffff"
# This adapter stops the suite just before it writes a long reply, and records each stop in a file.
STOPS_THE_SUITE = """
import os, signal, sys
from conformance.implementations.mutants.adapter import MutantLibrary
from conformance.implementations.serving import Server

class Stopping(Server):
    def on_recv(self, peer):
        words = super().on_recv(peer)
        if len(words[0]) > 2**20:
            with open("stops", "a") as stops:
                stops.write("x")
            os.kill(os.getppid(), signal.SIGSTOP)
        return words

Stopping(MutantLibrary("plain")).serve()
"""


def test_a_suite_that_is_suspended_for_many_timeouts_sees_no_hang(tmp_path):
    flags = ["-n0", "--timeout=1", "--case=range.frame-size/worker/odd-recv"]
    command = [*COMMAND, "run", *flags, "--", sys.executable, "-c", STOPS_THE_SUITE]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as suite:
        while suite.poll() is None and psutil.Process(suite.pid).status() != psutil.STATUS_STOPPED:
            time.sleep(0.02)
        time.sleep(6)
        suite.send_signal(signal.SIGCONT)
        output = suite.communicate()[0]
    assert (suite.returncode, (tmp_path / "stops").read_text()) == (0, "x"), output


def test_a_deadline_that_passes_while_the_suite_is_suspended_is_tried_again():
    attempts = []

    def body():
        rank = world.spawn("rank 1")
        rank.offer_deadline(60_000 if attempts else 1_000)
        scripted = ScriptedWorld.join(world, rank=rank)
        receiving, values = rank.recv(0), world.fresh(3)
        time.sleep(0 if attempts else 3)
        scripted.peers[0].send_frame(values)
        attempts.append(values)
        receiving.expect_values(values)

    with World(REFERENCE, "worker", timeout=5) as world:
        assert world.attempt(body) is None
    assert len(attempts) == 2


@pytest.mark.parametrize("wrapper", ["{}", "tee requests.log | {}", "cat | {} | cat"])
def test_a_tolerated_abort_passes_behind_any_wrapper_and_is_mentioned(tmp_path, wrapper):
    adapter = wrapper.format(shlex.join(mutant_command("narrow-but-in-range")))
    flags = [
        "--timeout=2",
        "--case",
        HUGE_COUNT,
        "--junit=r.xml",
        "--markdown=r.md",
        "--html=r.html",
    ]
    finished = run_command(tmp_path, "run", *flags, "--", "sh", "-c", adapter)
    assert finished.outcomes == {HUGE_COUNT: "pass"}
    note = finished.report["cases"][0]["note"]
    assert "died on a huge count" in note
    reports = [(tmp_path / f"r.{suffix}").read_text() for suffix in ("xml", "md", "html")]
    assert all(note in text for text in [finished.output, *reports])


def test_a_hang_is_still_a_hang_after_a_helper_has_exited(tmp_path):
    adapter = f"sleep 0.5 & exec {shlex.join(mutant_command('reads-in-turn'))}"
    case = "--case=failure.noticed-promptly/coordinator/behind-a-silent-worker"
    finished = run_command(tmp_path, "run", "--timeout=1", case, "--", "sh", "-c", adapter)
    assert finished.problems[0]["kind"] == "hang"


def test_a_low_limit_on_open_files_is_named_and_gives_no_verdict(tmp_path):
    limited = ["sh", "-c", 'ulimit -n 256; exec "$@"', "-", *COMMAND]
    large, many = "range.world-size/coordinator/size-300", "process.many-descriptors/worker/1100"
    cases = [f"--case={case}" for case in (A_MUST, large, many)]
    finished = run_command(tmp_path, "run", *cases, command=limited)
    assert finished.status == 2
    assert finished.outcomes == {A_MUST: "pass", large: "error", many: "skipped"}
    assert "limit of 256 open files (ulimit -n)" in finished.output


@pytest.mark.parametrize(
    ("limit", "words"),
    [(363, ["run"]), (64, ["run", "--case", A_MUST]), (64, ["soak"]), (64, ["interop", "c"])],
)
def test_too_few_open_files_are_refused_in_one_line(tmp_path, monkeypatch, limit, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(limits, "descriptor_limit", lambda: limit)
    (line,) = refusal_of(*words).splitlines()
    assert f"limit of {limit} open files (ulimit -n) is too low" in line


@pytest.fixture
def few_tasks(monkeypatch):
    """Fake a low limit on processes, since the kernel does not apply a real one to root."""
    real = resource.getrlimit
    monkeypatch.setattr(limits.os, "getuid", lambda: 54_321)
    monkeypatch.setattr(
        resource,
        "getrlimit",
        lambda kind: (40, 40) if kind == resource.RLIMIT_NPROC else real(kind),
    )


def test_a_low_limit_on_processes_is_refused_before_the_run(few_tasks):
    with pytest.raises(NoVerdictError, match=r"limit of 40 processes and threads \(ulimit -u\)"):
        make_plan(Settings(), None, print)


def test_a_crash_near_the_limit_on_processes_is_no_verdict(tmp_path, few_tasks):
    with World(from_command([str(greeting_then(tmp_path, "exit 1"))]), "worker", 5) as world:
        trial = run_trial(CASES[A_MUST], world, lambda: ScriptedWorld.join(world), Settings())
    assert trial.result.outcome == "error"
    assert "ulimit -u" in trial.result.message


@pytest.mark.parametrize(("first", "last"), [(16_000, 65_535), (1_024, 50_000)])
def test_leases_avoid_the_hosts_own_ephemeral_range(tmp_path, monkeypatch, first, last):
    (tmp_path / "range").write_text(f"{first}\t{last}\n")
    monkeypatch.setattr(leases, "_EPHEMERAL_SETTING", tmp_path / "range")
    for name in ("_ephemeral", "_candidates"):
        monkeypatch.setattr(leases, name, getattr(leases, name).__wrapped__)
    for _ in range(20):
        lease = leases.Lease()
        lease.release()
        assert not first <= lease.port <= last


@pytest.mark.parametrize("role", ["coordinator", "worker"])
def test_a_port_that_an_outgoing_connection_takes_is_tried_again(role):
    ports = []

    def body():
        ports.append(world.port)
        if len(ports) == 1:
            neighbour.bind(("127.0.0.1", world.port))
            neighbour.connect(server.getsockname())
        ScriptedWorld.join(world).check_usable()

    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.socket() as neighbour,
        World(REFERENCE, role, timeout=5) as world,
    ):
        assert world.attempt(body) is None
    assert len(set(ports)) == 2


def test_a_process_whose_environment_cannot_be_read_is_passed_over(monkeypatch):
    def environ(process):
        raise SystemError("returned a result with an exception set")

    monkeypatch.setattr(psutil.Process, "environ", environ)
    assert reaper.marked_processes("any") == []


def test_where_every_process_reports_as_running_processor_time_decides(monkeypatch):
    monkeypatch.setattr(activity.sys, "platform", "darwin")
    monkeypatch.setattr(psutil.Process, "status", lambda process: psutil.STATUS_RUNNING)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as cat:
        cat.stdin.write(b"x")
        cat.stdout.read(1)
        assert not activity.Activity([psutil.Process(cat.pid)]).is_running()
    ourselves = activity.Activity([psutil.Process()])
    before = ourselves.processor_seconds()
    while ourselves.processor_seconds() == before:
        pass
    assert ourselves.is_running()
