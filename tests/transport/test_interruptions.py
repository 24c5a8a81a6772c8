"""Exceptions at every point of every call, as signal handlers raise them.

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
# Some are of the kinds that the transport itself catches.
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
    transport._agreement.has_begun = True  # so the first sum checks its layout
    TcpAllReduceAggregator(transport).sum([data])


# Each call, and what a worker and a coordinator write for two of them in a row.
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


class History(NamedTuple):
    first: list[float]
    second: list[float] | None  # None after an error
    written: bytes


@contextlib.contextmanager
def connected(rank, incoming):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(incoming)
        ours.setblocking(False)
        transport = TcpTransport([Connection(ours, 1 - rank)], rank, 2, PATIENCE, 100)
        transport._reducer._spinner = None  # its path depends on the clock
        yield transport, theirs


def play(name, rank, run_first):
    """Let `run_first` make the first call, or not, and then make a second one."""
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
        return History(first.tolist(), outcome, read_to_end(peer))


def check_every_point(name, rank):
    counter, chance = Interrupter(()), random.Random(f"{name} {rank}")
    whole = play(name, rank, counter.run)
    skipped = play(name, rank, lambda *_: None)
    assert None not in (whole.second, skipped.second)
    failures = 0
    for point in range(1, counter.passed + 1):
        # Once; then again and again, from soon after, which is in the clean-up.
        gaps = [chance.choice([1, 1, 2, 3, 5, 8, 13, 21]) for _ in range(8)]
        for points in ({point}, set(itertools.accumulate([point, *gaps]))):
            interrupter = Interrupter(points, chance.choice(EXCEPTIONS))
            returned = []

            def run_first(*args, interrupter=interrupter, returned=returned):
                returned.append(interrupter.run(*args))

            history, where = play(name, rank, run_first), f"interrupted at {sorted(points)}"
            if returned:
                assert history == whole, where
            elif history.second is None:
                failures += 1
                assert history.first in (whole.first, skipped.first), where
                assert whole.written.startswith(history.written), where
            else:
                # A call that had ended is legal only where no real signal can come: the second
                # exception would have to stop the first statement of an `except` block.
                assert history in ([skipped] if len(points) == 1 else [skipped, whole]), where
    assert failures > counter.passed / 2


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("name", CALLS)
def test_after_any_exceptions_the_next_call_fails_or_is_right(name, rank, monkeypatch):
    if name == "streamed":
        monkeypatch.setattr(allreduce, "CHUNK", 2)
        monkeypatch.setattr(allreduce, "CHUNK_SIZE", 8)
    # This thread keeps its own trace function. Only pytest's timeout bounds the long loop.
    Background(check_every_point, name, rank).result(patience=None)


def check_every_point_of_a_close():
    def close_twice(interrupter):
        with connected(0, FIRST) as (transport, peer):
            with contextlib.suppress(KeyboardInterrupt):
                interrupter.run(transport.close)
            transport.close()
            assert transport._peers[0].sock.fileno() == -1
            assert read_to_end(peer) == b""

    close_twice(counter := Interrupter(()))
    for point in range(1, counter.passed + 1):
        close_twice(Interrupter({point}, KeyboardInterrupt))


def test_a_second_close_finishes_one_that_was_interrupted():
    Background(check_every_point_of_a_close).result()
