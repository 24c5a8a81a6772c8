"""The cost of waiting, counted in operations and on a fake clock."""

import resource
import socket

import pytest

from tcpreduce import deadline, spin
from tcpreduce.accept import WorkerAcceptor
from tcpreduce.connection import Connection
from tests.transport.helpers import Background, expect_frame, floats, frame, wait_until, word


class FakeClock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return FakeClock()


def test_a_slow_inspection_is_not_repeated_at_every_read(clock, monkeypatch):
    monkeypatch.setattr(deadline, "monotonic", clock)
    monkeypatch.setattr(deadline, "thread_time", clock)
    inspections = []

    def inspect(_):
        inspections.append(clock.now)
        clock.now += 2 * deadline.TICK

    waiting = deadline.Deadline(None)
    waiting.on_tick = inspect
    while clock.now < 25:
        waiting.check("rank 1")
        clock.now += 0.001
    assert len(inspections) == 2


def test_a_wait_looks_only_at_workers_that_have_news(lab, caplog, monkeypatch):
    size = min(200, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 3)
    coordinator, late, *others = lab.scripted_workers(size)
    for worker in others[:10]:
        worker.sendall(frame([1]))
    looked_at, peek = [], Connection.peek_header

    def record_and_peek(connection):
        looked_at.append(connection.rank)
        return peek(connection)

    monkeypatch.setattr(Connection, "peek_header", record_and_peek)
    monkeypatch.setattr(deadline, "REPORT_INTERVAL", 0.01)
    monkeypatch.setattr(deadline, "_ON_TICK_SHARE", 1)
    call = Background(coordinator.allreduce_sum, floats(1))
    wait_until(lambda: caplog.text.count("still waiting for rank 1 ") >= 3)
    assert sorted(looked_at) == list(range(2, 12))
    for worker in [*others[10:], late]:
        worker.sendall(frame([1]))
    call.result()
    expect_frame(late, [size])


def test_a_join_accepts_a_crowd_in_one_pass(lab):
    """Each pass polls every silent connection, so one accept per pass would be quadratic."""
    listener = lab.keep(socket.create_server(("127.0.0.1", lab.port), backlog=128))
    listener.setblocking(False)
    callers = [lab.caller(word(rank)) for rank in range(1, 61)]
    passes = []
    counting = deadline.Deadline(None)
    counting.check = passes.append
    for worker in WorkerAcceptor([listener], len(callers) + 1).accept_all(counting):
        worker.close()
    assert len(passes) < 10


@pytest.fixture
def spin_for(clock, monkeypatch):
    """A function that spins for an answer `seconds` away, and returns the outcome and the time."""
    monkeypatch.setattr(spin, "monotonic", clock)
    spinner = spin.Spinner()

    def run(seconds, each_pass=0.000_001):
        def poll(_):
            clock.now += each_pass
            return clock.now >= started + seconds

        started = clock.now
        return spinner.spin(poll), clock.now - started

    return run


def test_spins_that_pay_never_stop(spin_for):
    assert all(spin_for(0.000_1)[0] for _ in range(1000))


@pytest.mark.parametrize("each_pass", [0.000_001, 0.003], ids=["slow-peer", "busy-core"])
def test_spins_that_fail_take_a_small_share_and_are_tried_again(spin_for, clock, each_pass):
    lost = 0.0
    while clock.now < 5:
        has_paid, seconds = spin_for(1, each_pass)
        assert not has_paid
        lost += seconds
        clock.now += 0.001
    assert 0 < lost < 0.03 * clock.now
    clock.now += 1
    assert spin_for(0.000_1)[0]


def test_ranks_that_outnumber_the_cores_do_not_spin():
    assert spin.has_a_core_each(1)
    assert not spin.has_a_core_each(2**16)
