"""Tests of `run_ranks`: its values, what is copied into a rank, and which rank gets the blame."""

import atexit
import contextlib
import ctypes
import logging
import multiprocessing
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.testing import RankFailure, run_ranks
from tcpreduce import LengthMismatchError, PeerClosedError
from tests.suite.test_cleanup import wait_for


def failure_of(function, size, *args, **options):
    with pytest.raises(RankFailure) as caught:
        run_ranks(function, size, *args, **options)
    return caught.value


def headline(failure):
    return str(failure).partition("\n")[0]


def section(failure, rank):
    [found] = [
        text for text in str(failure).split("\n--- ")[1:] if text.startswith(f"rank {rank} ")
    ]
    return found


def test_a_closure_runs_in_joined_processes_and_values_come_in_rank_order(monkeypatch):
    scale = 10

    def add(transport, offset):
        data = np.float32([transport.rank * scale + offset])
        transport.allreduce_sum(data)
        return transport.rank, data[0], os.getpid(), np.random.random(), hash("text")

    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    numbers, sums, pids, draws, hashes = zip(*run_ranks(add, 4, 1), strict=True)
    assert (numbers, sums) == ((0, 1, 2, 3), (64,) * 4)
    assert len({*pids, os.getpid()}) == 5
    assert len(set(draws)) == len(set(hashes)) == 4


def test_large_values_cross_both_ways_and_shared_ones_stay_shared():
    data = np.arange(2**21)
    results = run_ranks(
        lambda transport, left, right: (left is right, left + transport.rank), 2, data, data
    )
    for rank, (is_shared, result) in enumerate(results):
        assert is_shared
        assert (result == data + rank).all()


def test_worlds_in_two_threads_leave_each_other_alone(tmp_path):
    def outlast(_):
        (tmp_path / "started").touch()
        assert wait_for((tmp_path / "other ended").exists)
        return "alive"

    with ThreadPoolExecutor() as pool:
        longer = pool.submit(run_ranks, outlast, 1)
        assert run_ranks(lambda _: wait_for((tmp_path / "started").exists), 1) == [True]
        (tmp_path / "other ended").touch()
        assert longer.result() == ["alive"]


def test_a_rank_sees_the_surroundings_as_they_are_now(monkeypatch, tmp_path):
    def look(_):
        import beside

        return os.environ["ADDED"], "HOME" in os.environ, Path.cwd(), beside.NAME

    run_ranks(lambda _: None, 1)  # This starts the fork server before the changes.
    (tmp_path / "beside.py").write_text("NAME = 'beside'")
    monkeypatch.setenv("ADDED", "1")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert run_ranks(look, 1) == [("1", False, tmp_path, "beside")]


def test_warnings_follow_the_filters_and_come_back_once():
    def warn(_):
        warnings.warn("old", DeprecationWarning, stacklevel=1)

    assert isinstance(failure_of(warn, 1).error, DeprecationWarning)
    with pytest.warns(DeprecationWarning, match="old") as shown:
        run_ranks(warn, 2)
    assert [warning.filename for warning in shown] == [__file__]


def test_an_exception_in_a_thread_fails_the_test_unless_its_warning_is_ignored():
    def start_a_thread(_):
        thread = threading.Thread(target=lambda: 1 / 0)
        thread.start()
        thread.join()

    warnings.resetwarnings()
    failure = failure_of(start_a_thread, 1)
    assert isinstance(failure.error, pytest.PytestUnhandledThreadExceptionWarning)
    assert "ZeroDivisionError" in headline(failure)
    warnings.simplefilter("ignore", pytest.PytestUnhandledThreadExceptionWarning)
    assert run_ranks(start_a_thread, 1) == [None]


def test_each_ranks_output_is_under_its_rank(caplog, capsys):
    def talk(transport, fails):
        rank = transport.rank
        print(f"print {rank}")
        os.write(2, b"raw \xff %d\n" % rank)
        logging.getLogger("training").info("log %d", rank)
        ctypes.CDLL(None).puts(b"C %d" % rank)
        transport.barrier()
        assert not fails

    caplog.set_level(logging.INFO, "training")
    failure = failure_of(talk, 2, True)
    for rank in range(2):
        lines = [f"print {rank}", f"raw \\xff {rank}", f"INFO training: log {rank}", f"C {rank}"]
        assert section(failure, rank).split(":\n  ")[-1].strip().split("\n  ") == lines
    capsys.readouterr()
    run_ranks(talk, 2, False)
    assert {"[rank 0] print 0", "[rank 1] C 1"} <= set(capsys.readouterr().out.splitlines())


def test_a_flood_of_output_is_cut_to_its_end():
    def flood(_):
        print("x" * 2**20, "\nthe end")
        raise ValueError

    report = str(failure_of(flood, 1))
    assert len(report) < 2**17
    assert "earlier bytes are left out" in report
    assert report.endswith("the end")


def fail_an_assert(_):
    assert [1, 2] == [1, 3]


def fail_after_closing(transport):
    """Close the transport and fail later, so that the peers report their failures first."""
    transport.close()
    time.sleep(0.2)
    raise KeyError("late")


def crash(_):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


@pytest.mark.parametrize(
    ("mistake", "summary", "detail"),
    [
        (fail_an_assert, "failed: assert [1, 2] == [1, 3]", "At index 1 diff: 2 != 3"),
        (fail_after_closing, "failed: KeyError: 'late'", 'raise KeyError("late")'),
        (crash, "was killed by SIGSEGV", "ctypes.string_at(0)"),
        (lambda _: signal.raise_signal(signal.SIGKILL), "was killed by SIGKILL", ""),
        (lambda _: sys.exit(0), "exited early, by sys.exit(0)", "SystemExit"),
        (lambda _: os._exit(0), "exited early, with status 0", ""),
    ],
    ids=["assert", "closed", "crash", "kill", "sys.exit", "os._exit"],
)
def test_the_rank_at_fault_leads_those_that_lose_their_peer(mistake, summary, detail):
    failure = failure_of(
        lambda transport: mistake(transport) if transport.rank == 2 else transport.barrier(), 3
    )
    assert (failure.rank, headline(failure)) == (2, f"rank 2 of 3 {summary}")
    assert detail in section(failure, 2)
    assert str(failure).split("\n--- ")[1].startswith("rank 2 ")


@pytest.mark.parametrize(
    ("cause", "answer"),
    [(fail_an_assert, lambda _: os._exit(3)), (lambda _: os._exit(3), fail_an_assert)],
    ids=["death-after-failure", "failure-after-death"],
)
def test_the_first_failure_leads_even_if_the_peer_swallows_its_transport_error(cause, answer):
    def play(transport):
        if transport.rank:
            cause(transport)
        with contextlib.suppress(PeerClosedError):
            transport.barrier()
        answer(transport)

    assert failure_of(play, 2).rank == 1


class CrashesWhenDropped:
    def __del__(self, crash=crash):
        crash(None)


@pytest.mark.parametrize(
    ("leave_behind", "summary"),
    [
        (lambda: threading.Timer(0.05, crash, [0]).start(), "was killed by SIGSEGV after"),
        (lambda: threading.Timer(0.05, os._exit, [3]).start(), "exited with status 3 after"),
        (lambda: threading.Timer(0.05, {}.popitem).start(), "KeyError"),
        (lambda: atexit.register(crash, 0), "was killed by SIGSEGV after"),
        (lambda: atexit.register({}.popitem), "KeyError"),
        (lambda: ctypes.CDLL(None)["__cxa_atexit"](ctypes.CDLL(None)._exit, 4, 0), "status 4"),
        (lambda: setattr(sys.modules[__name__], "kept", CrashesWhenDropped()), "SIGSEGV after"),
    ],
    ids=["thread", "thread-exits", "thread-raises", "atexit", "atexit-raises", "C", "finalizer"],
)
def test_a_crash_after_the_function_has_returned_is_a_failure(leave_behind, summary):
    def return_normally(_):
        leave_behind()

    assert summary in headline(failure_of(return_normally, 1))


def test_a_rank_ends_as_a_program_does(tmp_path):
    def leave_work(transport):
        sys.log = (tmp_path / f"file {transport.rank}").open("w")
        sys.log.write("flushed")
        atexit.register((tmp_path / "atexit").write_text, "ran")
        threading.Timer(0.1, (tmp_path / "thread").write_text, ["joined"]).start()
        threading.Thread(target=transport.recv, args=[0], daemon=True).start()

    run_ranks(leave_work, 2)
    assert {path.read_text() for path in tmp_path.iterdir()} == {"flushed", "ran", "joined"}
    failure = failure_of(lambda _: threading.Timer(300, print).start(), 1, timeout=0.5)
    assert section(failure, 0).startswith("rank 0 was still running")


def test_the_coordinator_leads_when_it_finds_a_mismatch():
    failure = failure_of(
        lambda transport: transport.allreduce_sum(np.ones(1 + transport.rank // 2, np.float32)), 3
    )
    assert (failure.rank, type(failure.error)) == (0, LengthMismatchError)
    assert pickle.loads(pickle.dumps(failure)).rank == 0


def test_a_rank_that_returns_too_soon_is_named():
    failure = failure_of(lambda transport: None if transport.rank == 2 else transport.barrier(), 3)
    assert headline(failure).startswith("rank 2 of 3 had returned when rank 0 lost its peer")
    assert "lost its peer" in section(failure, 1)


def test_a_hang_shows_every_stack_and_leads_with_the_rank_that_the_others_wait_for():
    def hang(transport):
        if transport.rank == 1:
            return
        if transport.rank == 2:
            ctypes.PyDLL(None).sleep(300)  # This call holds the GIL.
        transport.recv(1)

    failure = failure_of(hang, 3, timeout=1)
    assert (failure.rank, failure.error) == (2, None)
    assert headline(failure) == "timed out after 1 s, with ranks 0, 2 of 3 running"
    assert "PyDLL(None).sleep(300)" in section(failure, 2)
    assert "transport.recv(1)" in section(failure, 0)


def test_a_failure_does_not_wait_for_a_rank_that_hangs():
    failure = failure_of(
        lambda transport: 1 / 0 if transport.rank else time.sleep(600), 2, timeout=None
    )
    assert headline(failure).startswith("rank 1 of 2 failed: ZeroDivisionError")
    assert section(failure, 0).startswith("rank 0 was still running")


def test_a_skip_excuses_lost_peers_but_not_a_failure():
    def play(transport, fails):
        if transport.rank == 1:
            pytest.skip("no GPU")
        with contextlib.suppress(PeerClosedError if fails else ()):
            transport.barrier()
        raise ValueError

    with pytest.raises(pytest.skip.Exception, match="no GPU"):
        run_ranks(play, 2, False)
    assert failure_of(play, 2, True).rank == 0


class PickyError(Exception):
    def __init__(self, step, held):
        super().__init__(f"step {step}")
        self.held = held


@pytest.mark.parametrize("make", [int, threading.Lock], ids=["own-init", "unpicklable"])
def test_an_awkward_exception_keeps_its_type_and_text(make):
    def fail(_):
        raise PickyError(3, make())

    error = failure_of(fail, 1).error
    assert (type(error), str(error)) == (PickyError, "step 3")


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        (lambda _: threading.Lock(), [], "returned a lock that cannot cross"),
        (lambda _: Unloadable(), [], "returned a value that the caller cannot load"),
        (lambda _, argument: None, [Unloadable()], "args[0] cannot cross"),
        (lambda _: (number for number in [1]), [], "whose body a rank does not run"),
    ],
)
def test_a_value_that_does_not_arrive_is_a_failure(function, args, message):
    assert message in headline(failure_of(function, 1, *args))


def test_what_cannot_cross_is_named(monkeypatch, capsys, caplog, request, recwarn):
    ours, theirs = multiprocessing.Pipe()
    with socket.socket() as sock, ours, theirs:
        for value in (sock, threading.Lock(), ours, monkeypatch, capsys, caplog, request, recwarn):
            with pytest.raises(TypeError, match=r"args\[1\] cannot cross"):
                run_ranks(print, 1, "fine", {"nested": value})
        with pytest.raises(TypeError, match="variable 'sock' cannot cross"):
            run_ranks(lambda _: sock, 1)


async def asynchronous(_):
    pass


def generator(_):
    yield


@pytest.mark.parametrize(
    ("function", "size", "timeout", "error", "message"),
    [
        (2, print, 1, TypeError, "must be callable"),
        (asynchronous, 2, 1, TypeError, "async"),
        (generator, 2, 1, TypeError, "generator"),
        (print, "2", 1, TypeError, "must be an integer"),
        (print, True, 1, TypeError, "must be an integer"),
        (print, 0, 1, ValueError, "from 1 to 256"),
        (print, 10**6, 1, ValueError, "from 1 to 256"),
        (print, 2, "1", TypeError, "number of seconds"),
        (print, 2, 0, ValueError, "above 0"),
        (print, 2, float("nan"), ValueError, "above 0"),
    ],
)
def test_a_bad_argument_is_refused(function, size, timeout, error, message):
    with pytest.raises(error, match=message):
        run_ranks(function, size, timeout=timeout)


def test_no_descendant_and_no_descriptor_is_left():
    def scatter(_):
        without_environment = subprocess.Popen(["/bin/sleep", "300"], env={})
        outside_the_group = subprocess.Popen(["sleep", "300"], start_new_session=True)
        reading, writing = os.pipe()
        if (forked := os.fork()) == 0:
            os.setsid()
            os.close(writing)
            time.sleep(300)
        os.close(writing)
        os.read(reading, 1)
        # Without a return code, each `Popen` would warn that its process is still running.
        without_environment.returncode = outside_the_group.returncode = 0
        return os.getpid(), without_environment.pid, outside_the_group.pid, forked

    run_ranks(lambda _: None, 1)
    descriptors = psutil.Process().num_fds()
    [pids] = run_ranks(scatter, 1)
    assert psutil.Process().num_fds() <= descriptors
    assert wait_for(lambda: not any(map(is_running, pids)))


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def test_a_rank_can_use_multiprocessing():
    def in_a_pool(_):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.map(abs, [-1, -2])

    assert run_ranks(in_a_pool, 1) == [[1, 2]]


@settings(max_examples=3, deadline=None, database=None)
@given(st.integers())
def test_run_ranks_works_inside_given(number):
    assert run_ranks(lambda transport: number + transport.rank, 2) == [number, number + 1]
