"""Signals, forks, descriptors and float modes. Each test changes a process of its own."""

import os
import platform
import signal

import pytest

from tcpreduce import PeerClosedError
from tests.transport.helpers import expect_frame, frame, read_to_end, word


def test_importing_loads_no_test_tools(lab):
    loaded = lab.run_python("import sys; print(*sys.modules)").split()
    assert not {"pytest", "hypothesis", "conformance", "rich"} & set(loaded)


def test_signals_neither_break_a_frame_nor_extend_a_deadline(lab):
    assert lab.run_python("""
        import signal, threading
        coordinator, worker = loopback_pair()
        impatient, silent = loopback_pair(timeout=0.2)
        ours, theirs = np.arange(2**22, dtype=np.float32), np.ones(2**22, np.float32)
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
        threading.Thread(target=worker.allreduce_sum, args=[theirs]).start()
        coordinator.allreduce_sum(ours)
        print((ours == np.arange(2**22) + 1).all())
        try:
            impatient.recv(0)
        except TransportTimeoutError:
            print("timed out")
        signal.setitimer(signal.ITIMER_REAL, 0)
    """).splitlines() == ["True", "timed out"]


@pytest.mark.parametrize("rank", [0, 1])
def test_signals_do_not_extend_the_deadline_of_a_small_round(lab, rank):
    assert "timed out" in lab.run_python(f"""
        import signal
        world = loopback_pair(timeout=0.2)
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
        try:
            world[{rank}].barrier()
        except TransportTimeoutError as error:
            print(error)
        signal.setitimer(signal.ITIMER_REAL, 0)
    """)


def test_writing_to_a_dead_peer_raises_even_with_sigpipe_restored(lab):
    assert "rank 1" in lab.run_python("""
        import signal
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        coordinator, worker = loopback_pair()
        worker.close()
        try:
            for _ in range(10_000):
                coordinator.send(0, np.zeros(2**10, np.float32))
        except PeerClosedError as error:
            print(error)
    """)


@pytest.mark.parametrize(
    ("handler", "caught", "later"),
    [
        ("signal.default_int_handler", "KeyboardInterrupt", "earlier error: KeyboardInterrupt"),
        ("lambda *_: transport.close()", "TransportError", "the transport is closed"),
    ],
)
def test_ctrl_c_ends_a_round_and_releases_the_peer(lab, handler, caught, later):
    process = lab.start_python(f"""
        import signal
        signal.signal(signal.SIGINT, {handler})
        transport = TcpTransport.coordinator(ADDRESS, 2, timeout=None)
        data = np.ones(2**18, np.float32)
        try:
            transport.allreduce_sum(data)
        except {caught}:
            print((data == 1).all())
        input()
        try:
            transport.recv(0)
        except TransportError as error:
            print(error)
    """)
    worker = lab.caller(word(1) + frame([1] * 2**18)[:-4])
    worker.recv(1)  # the round is under way
    process.send_signal(signal.SIGINT)
    assert len(read_to_end(worker)) < 2**20
    print(file=process.stdin, flush=True)
    unchanged, error = lab.output_of(process).splitlines()
    assert unchanged == "True"
    assert later in error


def test_a_signal_handler_never_sees_some_gradients_summed_and_others_not(lab):
    assert (
        lab.run_python("""
        import signal
        transport = TcpTransport.coordinator(ADDRESS, 1)
        transport.allreduce_sum = lambda data, out: np.add(data, 1, out)
        gradients = [np.zeros(2**14, np.float32) for _ in range(64)]
        differences = []
        signal.signal(
            signal.SIGALRM, lambda *_: differences.append(gradients[0][0] - gradients[-1][0])
        )
        signal.setitimer(signal.ITIMER_REAL, 0.0003, 0.0003)
        while len(differences) < 300 or gradients[0][0] < 20:
            TcpAllReduceAggregator(transport).sum(gradients)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(any(differences))
    """)
        == "False"
    )


def test_ctrl_c_ends_a_join_and_releases_those_who_came(lab):
    process = lab.start_python("""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            TcpTransport.coordinator(ADDRESS, 3, join_timeout=None)
        except KeyboardInterrupt as error:
            input()  # still running, and the traceback still holds the join's frames
    """)
    worker = lab.caller(word(1))
    read_to_end(lab.caller(b"GET "))  # callers are heard in order, so the worker is in
    process.send_signal(signal.SIGINT)
    assert read_to_end(worker) == b""
    assert process.poll() is None


@pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"),
    reason="sets a register through x86-64 Linux's fenv_t",
)
@pytest.mark.parametrize("count", [1, 2**18])
def test_a_thread_that_flushes_subnormals_still_sums_them(lab, count):
    process = lab.start_python(f"""
        import ctypes
        libc, environment = ctypes.CDLL(None), (ctypes.c_uint32 * 8)()
        libc.fegetenv(environment)
        environment[7] |= 0x8040  # MXCSR: flush to zero, and read subnormals as zero
        libc.fesetenv(environment)
        data = np.ones({count}, np.uint32).view(np.float32)
        TcpTransport.coordinator(ADDRESS, 2).allreduce_sum(data)
        print(data.view(np.uint32)[-1], (data + data).view(np.uint32)[-1])
    """)
    read_to_end(lab.caller(word(1) + word(count) + word(1) * count))
    assert lab.output_of(process) == "2 0"  # the sum is right, and the thread flushes as before


def test_a_forked_child_cannot_use_or_harm_the_transport(lab):
    refusal, received = lab.run_python("""
        coordinator, worker = loopback_pair()
        worker.send(0, [1])
        if os.fork() == 0:
            try:
                with coordinator, worker:
                    coordinator.recv(0)
            except TransportError as error:
                print(error)
            raise SystemExit
        os.wait()
        worker.send(0, [2])
        print(coordinator.recv(0), coordinator.recv(0))
    """).splitlines()
    assert "forked" in refusal
    assert received == "[1.] [2.]"


def test_a_forked_child_does_not_hide_its_parents_death(lab):
    joining = lab.start_coordinator(2, timeout=20)
    process = lab.start_python("""
        transport = TcpTransport.worker(ADDRESS, 1)
        if os.fork() == 0:
            print(os.getpid())
            os.read(0, 1)  # lives until the test ends
        os._exit(0)
    """)
    child = int(process.stdout.readline())
    with pytest.raises(PeerClosedError, match="rank 1"):
        joining.result().recv(0)
    os.kill(child, 0)  # raises if it is gone


def test_descriptors_past_1024_work(lab):
    process = lab.start_python("""
        import resource
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (1200, hard))
        for _ in range(1100):
            os.dup(0)
        TcpTransport.coordinator(ADDRESS, 2).allreduce_sum(np.ones(2**18, np.float32))
    """)
    expect_frame(lab.caller(word(1) + frame([2] * 2**18)), [3] * 2**18)
    lab.output_of(process)


def leave_descriptors(count):
    return f"""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        taken = [os.dup(0)]
        while taken[-1] < 63:
            taken.append(os.dup(0))
        for _ in range({count}):
            os.close(taken.pop())
    """


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("TcpTransport.coordinator(ADDRESS, 65)", "ulimit -n"),
        ("TcpTransport.coordinator(ADDRESS, 2)", "Too many open files"),
        ("TcpTransport.worker(ADDRESS, 1)", "Too many open files"),
        ("loopback_pair()", "Too many open files"),
    ],
)
def test_having_no_descriptors_is_a_quick_error(lab, call, message):
    attempt = f"""
        try:
            {call}
        except TransportError as error:
            print(error)
    """
    assert message in lab.run_python(leave_descriptors(0) + attempt)


def test_running_out_of_descriptors_while_joining_is_a_quick_error(lab):
    attempt = """
        try:
            TcpTransport.coordinator(ADDRESS, 4)
        except TransportError as error:
            print(error)
    """
    process = lab.start_python(leave_descriptors(3) + attempt)
    for rank in (1, 2, 3):
        lab.caller(word(rank))
    assert "waiting for rank 3 to join: [Errno 24]" in lab.output_of(process)


def test_silent_strays_cannot_use_up_the_descriptors(lab):
    attempt = """
        print(TcpTransport.coordinator(ADDRESS, 2).recv(0))
    """
    process = lab.start_python(leave_descriptors(4) + attempt)
    for _ in range(4):
        lab.caller()
    lab.caller(word(1) + frame([8]))
    assert lab.output_of(process) == "[8.]"


def test_no_socket_outlives_a_close_or_a_failure(lab):
    assert lab.run_python("""
        before = os.listdir("/dev/fd")
        kept = [*loopback_pair(), *loopback_pair(timeout=0.01)]  # no help from the collector
        kept[0].close()
        for call in [
            lambda: kept[1].recv(0),
            lambda: kept[2].recv(0),
            lambda: kept[3].allreduce_sum(np.ones(2**18, np.float32)),
            lambda: TcpTransport.worker(ADDRESS, 1, join_timeout=0.02),
            lambda: TcpTransport.coordinator(ADDRESS, 2, join_timeout=0.02),
        ]:
            try:
                call()
            except TransportError as error:
                kept.append(error)
        print(len(kept), os.listdir("/dev/fd") == before)
    """).split() == ["9", "True"]
