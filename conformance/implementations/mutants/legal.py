"""Ports that behave in unusual ways which the protocol allows. None may fail a `must` case."""

import os
import select
import socket
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import ClassVar

import numpy as np

from conformance.implementations.mutants.plain import Plain, PortError, Socket
from conformance.implementations.mutants.registry import legal
from conformance.implementations.serving import Floats


@legal
class WritesInCrumbs(Plain):
    def write(self, connection: Socket, data: bytes) -> None:
        cuts = [*range(min(len(data), 24)), *range(24, len(data), 8191), len(data)]
        for start, end in pairwise(cuts):
            super().write(connection, data[start:end])


@legal
class WorksBackwards(Plain):
    def collect(self, length: int) -> dict[Socket, Floats]:
        return {connection: self.read_share(connection, length) for connection in self.peers[::-1]}

    def broadcast(self, total: Floats) -> None:
        for connection in self.peers[::-1]:
            self.write_frame(connection, total)


@legal
class MismatchAtTheCount(Plain):
    def read_share(self, connection: Socket, length: int) -> Floats:
        self.check_length(connection, length, self.read_count(connection))
        return self.read_values(connection, length)


@legal
class DrainsAndStaysUsable(Plain):
    def after_failure(self) -> None:
        pass

    def collect(self, length: int) -> dict[Socket, Floats]:
        shares = {connection: self.read_frame(connection) for connection in self.peers}
        for connection, values in shares.items():
            self.check_length(connection, length, len(values))
        return shares


@legal
class RetriesForever(Plain):
    def connect(self, host: str, port: int) -> Socket:
        while True:
            with suppress(ConnectionRefusedError):
                return super().connect(host, port)
            time.sleep(0.7)


@legal
class AcceptsAllThenReads(Plain):
    def gather(self, listener: Socket, size: int) -> dict[int, Socket]:
        self.accepted = [self.tuned(listener.accept()[0]) for _ in range(1, size)]
        slots: dict[int, Socket] = {}
        for connection in self.accepted:
            rank = self.decode_rank(self.read(connection, 4))
            self.check_rank(rank, size)
            self.admit(slots, rank, connection)
        return slots


@legal
class SendsCountEarly(Plain):
    """Writes the result's count before it reads any frame, which is the simplest pipelining."""

    def reduce(self, data: Floats) -> Floats:
        # The count of an empty result is the whole frame, so it must wait for the broadcast.
        if len(data):
            for connection in self.peers:
                self.write(connection, self.encode_count(len(data)))
        return super().reduce(data)

    def broadcast(self, total: Floats) -> None:
        for connection in self.peers:
            self.write(
                connection, self.encode_values(total) if len(total) else self.encode_count(0)
            )


@legal
class ThreadForEachWorker(Plain):
    def collect(self, length: int) -> dict[Socket, Floats]:
        with ThreadPoolExecutor(len(self.peers) or 1) as pool:
            shares = pool.map(lambda peer: self.read_share(peer, length), self.peers)
            return dict(zip(self.peers, shares, strict=True))


@legal
class CanonicalNanInSums(Plain):
    def store(self, data: Floats, total: Floats) -> None:
        data[:] = np.where(np.isnan(total), -np.float32("nan"), total)


@legal
class NarrowButInRange(Plain):
    """Supports only the required sizes, binds nothing in a world of 1, and has a tiny backlog."""

    backlog = 4

    def coordinate(self, address: str, size: int) -> None:
        self.world_size = size
        if size != 1:
            super().coordinate(address, size if size <= 300 else 0)

    def work(self, address: str, rank: int, size: int) -> None:
        super().work(address, rank if rank < 300 else 0, size)
        self.world_size = None

    def read_values(self, connection: Socket, count: int) -> Floats:
        if count > 2**22:
            os.abort()
        return super().read_values(connection, count)


@legal
class ClosesGracefully(Plain):
    def close(self) -> None:
        for connection in self.peers:
            with suppress(OSError, PortError):
                connection.shutdown(socket.SHUT_WR)
                while self.read_some(connection, 2**20):
                    pass
        super().close()

    def after_failure(self) -> None:
        super().close()


@legal
class Chatty(Plain):
    """Logs lines that resemble replies, and bytes that are not UTF-8."""

    def write(self, connection: Socket, data: bytes) -> None:
        os.write(1, b"@okay \xff\x1b[2J writing\n @ok\n")
        print("@error this is standard error " * 100, file=sys.stderr, flush=True)
        super().write(connection, data)


@legal
class HasItsOwnDeadline(Plain):
    """Fails a call cleanly after 8 seconds of silence, unless another deadline was set."""

    def time_left(self) -> float | None:
        return super().time_left() or 8.0


@legal
class DropsOverdueRanks(Plain):
    """Drops the oldest unannounced connection whenever the join is idle for 8 seconds."""

    def first_readable(self, connections: Sequence[Socket], subject: str) -> Socket:
        unannounced = [] if self.peers else list(connections[:-1])
        if unannounced and not select.select(connections, [], [], 8)[0]:
            unannounced[0].shutdown(socket.SHUT_RDWR)
        return super().first_readable(connections, subject)


@legal
class VerySlow(Plain):
    """Sleeps before its first calls and each close, and keeps parts of its last 400 results."""

    calls = 0
    pool: ClassVar[deque[Floats]] = deque(maxlen=400)

    @contextmanager
    def call(self) -> Iterator[None]:
        self.calls += 1
        if self.calls < 6:
            time.sleep(0.01)
        with super().call():
            yield

    def store(self, data: Floats, total: Floats) -> None:
        super().store(data, total)
        self.pool.append(total[: 2**14].copy())

    def close(self) -> None:
        time.sleep(0.01)
        super().close()
