"""Signals, forks, descriptors and float modes. Each test changes a process of its own."""

import contextlib
import ctypes
import os
import platform
import resource
import signal
import sys

import numpy as np
import pytest

from tcpreduce import (
    PeerClosedError,
    TcpAllReduceAggregator,
    TcpTransport,
    TransportError,
    TransportTimeoutError,
    loopback_pair,
)
from tests.transport.helpers import call, expect_frame, floats, frame, read_to_end, word

alone = pytest.mark.ranks(1)
# Rank 0 is under test. Rank 1 plays its peers with raw sockets, and `transport` keeps them in step.
with_a_scripted_peer = pytest.mark.ranks(2)


@contextlib.contextmanager
def alarms(interval, handler=lambda *_: None):
    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, interval, interval)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def pid_of_rank_0(transport):
    pid = np.array([os.getpid()], np.int32)
    transport.broadcast(pid.view(np.float32))
    return int(pid[0])


@contextlib.contextmanager
def descriptors_left(count):
    before, taken = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, before[1]))
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.dup(0))
    for _ in range(count):
        os.close(taken.pop())
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_importing_loads_no_test_tools(lab):
    process = lab.start(sys.executable, "-c", "import sys, tcpreduce; print(*sys.modules)")
    loaded = set(lab.output_of(process).split())
    assert "tcpreduce" in loaded
    assert not {"pytest", "hypothesis", "conformance", "rich", "cloudpickle"} & loaded


@pytest.mark.ranks(2)
def test_signals_do_not_break_a_frame(transport):
    ramp = np.arange(2**22, dtype=np.float32)
    data = np.ones_like(ramp) if transport.rank else ramp.copy()
    with alarms(0.0005):
        transport.allreduce_sum(data)
    assert (data == ramp + 1).all()


@alone
def test_signals_do_not_extend_the_deadline_of_a_recv():
    impatient, silent = loopback_pair(timeout=0.2)
    with impatient, silent, alarms(0.0005), pytest.raises(TransportTimeoutError):
        impatient.recv(0)


@alone
@pytest.mark.parametrize("rank", [0, 1])
def test_signals_do_not_extend_the_deadline_of_a_small_round(rank):
    pair = loopback_pair(timeout=0.2)
    with pair[0], pair[1], alarms(0.0005), pytest.raises(TransportTimeoutError, match="timed out"):
        pair[rank].barrier()


@pytest.mark.ranks(2)
def test_writing_to_a_dead_peer_raises_even_with_sigpipe_restored(transport):
    def keep_sending():
        for _ in range(10_000):
            transport.send(0, np.zeros(2**10, np.float32))

    if transport.rank == 0:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        with pytest.raises(PeerClosedError, match="rank 1"):
            keep_sending()


@with_a_scripted_peer
@pytest.mark.parametrize(
    ("closes", "caught", "later"),
    [
        (False, KeyboardInterrupt, "earlier error: KeyboardInterrupt"),
        (True, TransportError, "the transport is closed"),
    ],
)
def test_ctrl_c_ends_a_round_and_releases_the_peer(transport, address, closes, caught, later):
    pid = pid_of_rank_0(transport)
    if transport.rank:
        with call(address, word(1) + frame([1] * 2**18)[:-4]) as worker:
            worker.recv(1)  # The round is under way once a byte arrives.
            os.kill(pid, signal.SIGINT)
            assert len(read_to_end(worker)) < 2**20
        transport.barrier()
        return
    handler = (lambda *_: coordinator.close()) if closes else signal.default_int_handler
    signal.signal(signal.SIGINT, handler)
    coordinator = TcpTransport.coordinator(address, 2, timeout=None)
    data = np.ones(2**18, np.float32)
    with pytest.raises(caught):
        coordinator.allreduce_sum(data)
    assert (data == 1).all()
    transport.barrier()
    with pytest.raises(TransportError, match=later):
        coordinator.recv(0)


@alone
def test_a_signal_handler_never_sees_some_gradients_summed_and_others_not(transport):
    transport._reducer.reduce = lambda data, _, out: np.add(data, 1, out)
    gradients = [np.zeros(2**14, np.float32) for _ in range(64)]
    differences = []
    with alarms(0.0003, lambda *_: differences.append(gradients[0][0] - gradients[-1][0])):
        while len(differences) < 300 or gradients[0][0] < 20:
            TcpAllReduceAggregator(transport).sum(gradients)
    assert not any(differences)


@alone
def test_two_signals_at_once_leave_no_round_half_done():
    both = {signal.SIGINT, signal.SIGTERM}

    def deliver_both(*_):
        signal.pthread_sigmask(signal.SIG_BLOCK, both)
        for number in both:
            signal.signal(number, signal.default_int_handler)
            signal.raise_signal(number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, both)

    def interrupted_round():
        try:
            worker.allreduce_sum(floats(2))
        finally:
            signal.pthread_sigmask(signal.SIG_BLOCK, [])  # This runs any handler that is still due.

    coordinator, worker = loopback_pair()
    worker._peers[0].read_whole = deliver_both  # The signals come once the frame is sent.
    # A tracer such as coverage.py lets the second signal in before the first is recorded. The call
    # then still seems to be running, so `close` leaves the socket open and the test closes it.
    with coordinator, worker, worker._peers[0].sock:
        with pytest.raises(KeyboardInterrupt):
            interrupted_round()
        with pytest.raises(TransportError, match=r"earlier (error: KeyboardInt|call was cut)"):
            worker.allreduce_sum(floats(200))


@alone
def test_a_handler_that_would_wait_for_the_call_it_interrupted_fails_at_once():
    waiting, silent = loopback_pair(timeout=None)
    waiting._peers[0].poll_readable = lambda _: signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, lambda *_: waiting.recv(0))
    with waiting, silent, pytest.raises(TransportError, match="its own call on rank 1"):
        waiting.recv(0)


@with_a_scripted_peer
def test_ctrl_c_ends_a_join_and_releases_those_who_came(transport, address):
    pid = pid_of_rank_0(transport)
    if transport.rank:
        with call(address, word(1)) as worker, call(address, b"GET ") as stray:
            read_to_end(stray)  # Connections are read in order, so the worker has joined.
            os.kill(pid, signal.SIGINT)
            assert read_to_end(worker) == b""
        transport.barrier()
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt) as interruption:
        TcpTransport.coordinator(address, 3, join_timeout=None)
    transport.barrier()
    assert interruption.tb  # The traceback kept the join's sockets from being collected.


@pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"),
    reason="sets a register through x86-64 Linux's fenv_t",
)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("count", [1, 2**18])
def test_a_thread_that_flushes_subnormals_still_sums_them(transport, count):
    libc, environment = ctypes.CDLL(None), (ctypes.c_uint32 * 8)()
    libc.fegetenv(environment)
    environment[7] |= 0x8040  # These MXCSR bits flush results to zero, and read subnormals as zero.
    libc.fesetenv(environment)
    data = np.ones(count, np.uint32).view(np.float32)
    transport.allreduce_sum(data)
    assert (data.view(np.uint32) == 2).all()
    assert (data + data).view(np.uint32)[-1] == 0  # The thread still flushes subnormals.


@pytest.mark.ranks(2)
def test_a_forked_child_cannot_use_or_harm_the_transport(transport):
    transport.send(0, [1])
    if os.fork() == 0:
        with transport, pytest.raises(TransportError, match="forked"):
            transport.recv(0)
        return
    assert os.wait()[1] == 0
    transport.send(0, [2])
    assert [*transport.recv(0), *transport.recv(0)] == [1, 2]


@alone
def test_a_forked_child_does_not_hide_its_parents_death(address):
    never_written, _ = os.pipe()
    if os.fork() == 0:
        worker = TcpTransport.worker(address, 1)
        if (child := os.fork()) == 0:
            os.read(never_written, 1)  # The child lives until the test ends.
        worker.send(0, [child])
        os._exit(0)
    with TcpTransport.coordinator(address, 2, timeout=20) as coordinator:
        [child] = coordinator.recv(0)
        with pytest.raises(PeerClosedError, match="rank 1"):
            coordinator.recv(0)
    os.kill(int(child), 0)  # This raises if the child is gone.


@with_a_scripted_peer
def test_descriptors_past_1024_work(transport, address):
    if transport.rank:
        with call(address, word(1) + frame([2] * 2**18)) as worker:
            expect_frame(worker, [3] * 2**18)
        return
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1200, hard))
    for _ in range(1100):
        os.dup(0)
    with TcpTransport.coordinator(address, 2) as coordinator:
        coordinator.allreduce_sum(np.ones(2**18, np.float32))


@alone
@pytest.mark.parametrize(
    ("join", "message"),
    [
        (lambda address: TcpTransport.coordinator(address, 65), "ulimit -n"),
        (lambda address: TcpTransport.coordinator(address, 2), "Too many open files"),
        (lambda address: TcpTransport.worker(address, 1), "Too many open files"),
        (lambda address: loopback_pair(), "Too many open files"),
    ],
    ids=["large-world", "coordinator", "worker", "pair"],
)
def test_having_no_descriptors_is_a_quick_error(address, join, message):
    with descriptors_left(0), pytest.raises(TransportError, match=message):
        join(address)


@with_a_scripted_peer
def test_running_out_of_descriptors_while_joining_is_a_quick_error(transport, address):
    if transport.rank:
        with call(address, word(1)), call(address, word(2)), contextlib.ExitStack() as third:
            # The third connection ends the join, which may reset it before it has written.
            with contextlib.suppress(ConnectionError):
                third.enter_context(call(address, word(3)))
            transport.barrier()
        return
    message = r"waiting for rank 3 to join: \[Errno 24\]"
    with descriptors_left(3), pytest.raises(TransportError, match=message):
        TcpTransport.coordinator(address, 4)
    transport.barrier()


@with_a_scripted_peer
def test_silent_strays_cannot_use_up_the_descriptors(transport, address):
    if transport.rank:
        with contextlib.ExitStack() as callers:
            for first_bytes in [b""] * 4 + [word(1) + frame([8])]:
                callers.enter_context(call(address, first_bytes))
            transport.barrier()
        return
    with descriptors_left(4), TcpTransport.coordinator(address, 2) as coordinator:
        assert coordinator.recv(0).tolist() == [8]
    transport.barrier()


@alone
def test_no_socket_outlives_a_close_or_a_failure(address):
    before = os.listdir("/dev/fd")  # noqa: PTH208
    # Keep every object alive, so that the garbage collector closes no socket.
    kept = [*loopback_pair(), *loopback_pair(timeout=0.01)]
    kept[0].close()
    for attempt in [
        lambda: kept[1].recv(0),
        lambda: kept[2].recv(0),
        lambda: kept[3].allreduce_sum(np.ones(2**18, np.float32)),
        lambda: TcpTransport.worker(address, 1, join_timeout=0.02),
        lambda: TcpTransport.coordinator(address, 2, join_timeout=0.02),
    ]:
        with pytest.raises(TransportError) as failure:
            attempt()
        kept.append(failure.value)
    assert os.listdir("/dev/fd") == before  # noqa: PTH208
