"""Raises exceptions at every point of every call, as signal handlers can.

The peer's frames are in the socket beforehand, so each run takes the same path, on one thread.
"""

import contextlib
import errno
import itertools
import random
import socket
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import tcpreduce
from tcpreduce import TcpAllReduceAggregator, TcpTransport, TransportError, allreduce
from tcpreduce.connection import Connection
from tests.transport.helpers import PATIENCE, Background, floats, frame, read_to_end, word

PACKAGE = str(Path(tcpreduce.__file__).parent)
# The transport itself catches some of these kinds.
EXCEPTIONS = [
    KeyboardInterrupt,
    SystemExit,
    TimeoutError,
    IndexError,
    ValueError,
    TransportError,
    lambda: BlockingIOError(errno.EAGAIN, "from a handler that writes to a full pipe"),
]
EMPTY, SAME = frame([]), word(1) + b"ok\0\0"
LAYOUT = word(16) + b"layout\ntcpreduce 0.3 or later, and a world of 2\n0 of shape (3,)\0"


class Interrupter:
    """Raises at chosen points in the package: before a line, at a call, and after a C call.

    Python removes a hook that has raised, so each of the two hooks puts the other back.
    """

    def __init__(self, points, make_exception=None):
        self._points, self._make_exception = points, make_exception
        self.passed = 0

    def run(self, function, *args):
        sys.settrace(self._trace)
        sys.setprofile(self._profile)
        try:
            return function(*args)
        finally:
            sys.setprofile(None)
            sys.settrace(None)

    def _trace(self, frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line":
            if not sys.getprofile():
                sys.setprofile(self._profile)
            self._pass_point()
        return self._trace

    def _profile(self, frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(PACKAGE):
            if not sys.gettrace():
                sys.settrace(self._trace)
                while frame:
                    frame.f_trace, frame = self._trace, frame.f_back
            self._pass_point()

    def _pass_point(self):
        self.passed += 1
        if self.passed in self._points:
            raise self._make_exception()


def receive(transport, data):
    data[:] = transport.recv(0)


def aggregate(method, split):
    def call(transport, data):
        getattr(TcpAllReduceAggregator(transport), method)(split(data))

    return call


def sum_after_a_check(transport, data):
    transport._agreement.has_begun = True  # This makes the first sum check its layout.
    TcpAllReduceAggregator(transport).sum([data])


# Each entry has a call, and what the peer writes for two such calls: first as a worker, and then as
# the coordinator.
FIRST, SECOND = frame([10, 20, 30]), frame([1000, 2000, 3000])
ROUNDS = (FIRST + SECOND,) * 2
CALLS = {
    "send": (lambda transport, data: transport.send(0, data), (b"", b"")),
    "recv": (receive, ROUNDS),
    "allreduce": (TcpTransport.allreduce_sum, ROUNDS),
    "streamed": (TcpTransport.allreduce_sum, ROUNDS),
    "barrier": (lambda transport, _: transport.barrier(), (EMPTY * 2,) * 2),
    "broadcast": (TcpTransport.broadcast, (EMPTY * 4, FIRST + EMPTY + SECOND + EMPTY)),
    "average": (aggregate("average", lambda data: [data[:1], data[1:]]), ROUNDS),
    "check_layout": (
        aggregate("check_layout", lambda data: [data]),
        ((EMPTY + SAME) * 2, (LAYOUT + SAME) * 2),
    ),
    "checked-sum": (sum_after_a_check, (EMPTY + SAME + ROUNDS[0], LAYOUT + SAME + ROUNDS[0])),
}


class TwoCalls(NamedTuple):
    """The arrays after two calls in a row, and the bytes that the transport wrote."""

    first: list[float]
    second: list[float] | None  # This is None if the second call failed.
    written: bytes


@contextlib.contextmanager
def connected(rank, incoming):
    own_end, peer_end = socket.socketpair()
    with own_end, peer_end:
        peer_end.sendall(incoming)
        own_end.setblocking(False)
        transport = TcpTransport([Connection(own_end, 1 - rank)], rank, 2, PATIENCE, 100)
        transport._reducer._spinner = None  # A spin's path depends on the clock.
        yield transport, peer_end


def play(name, rank, run_first):
    """Make the named call twice. `run_first` makes, interrupts or skips the first call."""
    call, incoming = CALLS[name]
    first, second = floats(1, 2, 3), floats(100, 200, 300)
    with connected(rank, incoming[rank]) as (transport, peer):
        with contextlib.suppress(BaseException):
            run_first(call, transport, first)
        try:
            call(transport, second)
            outcome = second.tolist()
        except TransportError:
            outcome = None
        transport.close()
        return TwoCalls(first.tolist(), outcome, read_to_end(peer))


def check_every_point(name, rank):
    counter, chance = Interrupter(()), random.Random(f"{name} {rank}")
    whole = play(name, rank, counter.run)
    skipped = play(name, rank, lambda *_: None)
    assert None not in (whole.second, skipped.second)
    failures = 0
    for point in range(1, counter.passed + 1):
        # Interrupt once. Then interrupt repeatedly, at points close enough to hit the clean-up.
        gaps = [chance.choice([1, 1, 2, 3, 5, 8, 13, 21]) for _ in range(8)]
        for points in ({point}, set(itertools.accumulate([point, *gaps]))):
            interrupter = Interrupter(points, chance.choice(EXCEPTIONS))
            returned = []

            def run_first(*args, interrupter=interrupter, returned=returned):
                returned.append(interrupter.run(*args))

            observed, where = play(name, rank, run_first), f"interrupted at {sorted(points)}"
            if returned:
                assert observed == whole, where
            elif observed.second is None:
                failures += 1
                assert observed.first in (whole.first, skipped.first), where
                assert whole.written.startswith(observed.written), where
            else:
                # An interrupted call may have finished only if a second exception hit the first
                # statement of an `except` block, where no real signal can arrive.
                assert observed in ([skipped] if len(points) == 1 else [skipped, whole]), where
    assert failures > counter.passed / 2


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("name", CALLS)
def test_after_any_exceptions_the_next_call_fails_or_is_right(name, rank, monkeypatch):
    if name == "streamed":
        monkeypatch.setattr(allreduce, "CHUNK", 2)
        monkeypatch.setattr(allreduce, "CHUNK_SIZE", 8)
    # A new thread leaves this thread's trace function alone. Only pytest's timeout bounds the loop.
    Background(check_every_point, name, rank).result(patience=None)


def check_every_point_of_a_close():
    def close_twice(interrupter):
        with connected(0, FIRST) as (transport, peer):
            with contextlib.suppress(KeyboardInterrupt):
                interrupter.run(transport.close)
            transport.close()
            assert transport._peers[0].sock.fileno() == -1
            assert read_to_end(peer) == b""

    counter = Interrupter(())
    close_twice(counter)
    for point in range(1, counter.passed + 1):
        close_twice(Interrupter({point}, KeyboardInterrupt))


def test_a_second_close_finishes_one_that_was_interrupted():
    Background(check_every_point_of_a_close).result()
