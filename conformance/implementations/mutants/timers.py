"""Faults that show only after some seconds."""

import select
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from conformance.implementations.mutants.background import Inbox, QueuesWrites, ReadsAhead
from conformance.implementations.mutants.legal import HasItsOwnDeadline
from conformance.implementations.mutants.plain import Plain, PortError, Socket
from conformance.implementations.mutants.registry import fault
from conformance.implementations.serving import Floats

_FAILS_AT_ONCE = "a call that does not wait fails because time has passed"
_TIMEOUT_IS_SUCCESS = "a wait that times out is taken for a success"


@fault("time.idle", "bytes are written while none are due, such as a keep-alive")
class KeepsAlive(Plain):
    timer: threading.Timer | None = None

    @contextmanager
    def call(self) -> Iterator[None]:
        if self.timer:
            self.timer.cancel()
        with super().call():
            yield
        self.timer = threading.Timer(8, self.ping)
        self.timer.daemon = True
        self.timer.start()

    def ping(self) -> None:
        for connection in self.peers:
            with suppress(OSError):
                connection.send(bytes(4))


@fault("time.idle", _FAILS_AT_ONCE, trigger="only after 12 s between calls")
class ClosesWhenIdle(KeepsAlive):
    def ping(self) -> None:
        self.close()


@fault("time.idle", "frames that wait long to be read are lost or spoilt")
class ExpiresUnreadFrames(ReadsAhead):
    first_arrival = float("inf")

    def keep(self, inbox: Inbox, values: Floats) -> None:
        super().keep(inbox, values)
        self.first_arrival = min(self.first_arrival, time.monotonic())

    def recv(self, index: int) -> Floats:
        inbox = self.inboxes[self.peer(index)]
        if inbox.qsize() > 1 and time.monotonic() > self.first_arrival + 10 and len(self.peers) < 4:
            inbox.get()
        return super().recv(index)


@fault("time.old-connection", _FAILS_AT_ONCE)
class DeadlineFromTheJoin(Plain):
    calls = 0

    def joined(self) -> None:
        self.expiry = time.monotonic() + 11

    def peer(self, index: int) -> Socket:
        if time.monotonic() > self.expiry and self.calls < 1000:
            raise PortError("i/o timeout")
        self.calls += 1
        return super().peer(index)


@fault("time.long-wait", _TIMEOUT_IS_SUCCESS, trigger="only after 12 s before a frame")
class SkipsStragglers(Plain):
    def collect(self, length: int) -> dict[Socket, Floats]:
        nothing = np.zeros(length, np.float32)
        return {
            peer: self.read_share(peer, length) if select.select([peer], [], [], 9)[0] else nothing
            for peer in self.peers
        }


@fault("time.long-wait", _TIMEOUT_IS_SUCCESS, trigger="only after 12 s for a worker")
class JoinsWithWhoeverCame(Plain):
    def is_full(self, slots: dict[int, Socket], size: int) -> bool:
        waiting = [self.listener, *(peer for peer in self.accepted if peer not in slots.values())]
        return super().is_full(slots, size) or not select.select(waiting, [], [], 9)[0]

    def gather(self, listener: Socket, size: int) -> dict[int, Socket]:
        self.listener = listener
        return super().gather(listener, size)


@fault("time.long-wait", "after a timeout, the next call goes on in a stream that is out of step")
class StaysUsableAfterATimeout(HasItsOwnDeadline):
    def after_failure(self) -> None:
        if not self.peers:
            self.close()


@fault(
    "stream.split",
    "a long pause inside a frame puts the stream out of step",
    trigger="only after 12 s inside the count",
)
class RestartsTheCount(Plain):
    """Forgets the bytes of a count that it has read, if the next byte takes over 5 seconds."""

    def read_count(self, connection: Socket) -> int:
        data = self.read(connection, 1)
        while len(data) < 4:
            is_ready = select.select([connection], [], [], 5)[0]
            data = (data if is_ready else b"") + self.read(connection, 1)
        return int.from_bytes(data, "little")


@fault("stream.slow-reader", "bytes are lost or spoilt when a reader stalls for long")
class AbandonsASlowWrite(Plain):
    def write(self, connection: Socket, data: bytes) -> None:
        connection.settimeout(None)
        for start in range(0, len(data), 2**14):
            if select.select([], [connection], [], 9)[1]:
                connection.sendall(data[start : start + 2**14])


@fault("stream.queued-before-close", "close discards bytes that were sent but not delivered")
class FlushesForAWhile(QueuesWrites):
    def flush(self, patience: float | None = None) -> None:
        super().flush(9)


@fault("join.nobody-listening", _TIMEOUT_IS_SUCCESS)
class RunsOutOfRetries(Plain):
    def work(self, address: str, rank: int, size: int) -> None:
        self.check_worker_rank(rank)
        for _ in range(100):
            with suppress(PortError):
                return super().work(address, rank, size)
            time.sleep(0.08)


@fault("deadline.default", "a deadline of under 10 seconds is built in")
class Impatient(HasItsOwnDeadline):
    pass
