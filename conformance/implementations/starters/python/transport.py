"""A sample tcpreduce transport, for you to replace. It takes and returns `array("f")`."""

from __future__ import annotations

import operator
import selectors
import socket
import sys
import time
from array import array
from collections.abc import Generator
from contextlib import suppress

VALUE_ORDER = "little"
MAX_WORLD_SIZE = 2**16
# The coordinator drops a connection that announces this rank or higher. The first four bytes of
# HTTP, of TLS and of a big-endian rank all decode to such a number.
FIRST_STRAY_RANK = 2**16
CHUNK_SIZE = 2**20
# A close discards at most this much unread input. That is more than a socket's buffer holds, and
# the limit keeps a peer that never stops writing from blocking the close.
MAX_DRAINED_CHUNKS = 64

# A generator of this type does the reading or writing for one peer. Whenever it would block, it
# yields the selector event to wait for. That lets a call serve all its peers at once, and so
# notice a dead peer while another is silent.
Steps = Generator[int, None, None]


class TransportError(Exception):
    pass


class Transport:
    """One rank's connections to its peers.

    `timeout`, in seconds, limits the join and each later call. None means no limit.
    """

    def __init__(
        self, rank: int, world_size: int, sockets: dict[int, socket.socket], timeout: float | None
    ) -> None:
        self.rank = rank
        self.world_size = world_size
        self._sockets = dict(sorted(sockets.items()))
        self._timeout = timeout
        self._closed = False
        for connection in sockets.values():
            connection.setblocking(False)

    @classmethod
    def coordinator(cls, address: str, world_size: int, timeout: float | None = None) -> Transport:
        check_world_size(world_size)
        try:
            host, port = split(address)
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            raise TransportError(f"coordinator failed to bind {address}: {error}") from error
        try:
            with listener:
                workers = admit(listener, world_size, deadline_after(timeout))
        except OSError as error:
            raise TransportError(f"the join failed: {error}") from error
        return cls(0, world_size, workers, timeout)

    @classmethod
    def worker(
        cls, address: str, rank: int, world_size: int, timeout: float | None = None
    ) -> Transport:
        if rank <= 0:
            raise TransportError("worker rank must be > 0; use coordinator() for rank 0")
        check_world_size(world_size)
        if rank >= world_size:
            raise TransportError(f"invalid worker rank {rank} in a world of {world_size}")
        try:
            host, port = split(address)
            connection = socket.create_connection((host, port), timeout)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            connection.sendall(rank.to_bytes(4, "little"))
        except OSError as error:
            message = f"worker rank {rank} failed to connect to {address}: {error}"
            raise TransportError(message) from error
        return cls(rank, world_size, {0: connection}, timeout)

    def send(self, peer: int, values: array[float]) -> None:
        self._write([self._rank_of(peer)], values, deadline_after(self._timeout))

    def recv(self, peer: int) -> array[float]:
        return self._read([self._rank_of(peer)], None, deadline_after(self._timeout))[0]

    def allreduce_sum(self, buffer: array[float]) -> None:
        """Replace `buffer` with the sum of all ranks' buffers. A failure leaves it unchanged."""
        ranks, deadline = list(self._sockets), deadline_after(self._timeout)
        if self.rank == 0:
            total = buffer
            for values in self._read(ranks, len(buffer), deadline):
                # Adding as doubles and then rounding gives exactly the float32 sum.
                total = array("f", map(operator.add, total, values))
            self._write(ranks, total, deadline)
        else:
            self._write(ranks, buffer, deadline)
            [total] = self._read(ranks, len(buffer), deadline)
        buffer[:] = total

    def close(self) -> None:
        self._closed = True
        for connection in self._sockets.values():
            hang_up(connection)

    def _rank_of(self, peer: int) -> int:
        count = len(self._sockets)
        if not 0 <= peer < count:
            raise TransportError(f"peer index {peer} out of range (have {count} peers)")
        return peer + 1 if self.rank == 0 else 0

    def _write(self, ranks: list[int], values: array[float], deadline: float | None) -> None:
        frame = len(values).to_bytes(4, "little") + reordered(values[:]).tobytes()
        self._run({rank: write(self._sockets[rank], frame) for rank in ranks}, deadline)

    def _read(
        self, ranks: list[int], expected: int | None, deadline: float | None
    ) -> list[array[float]]:
        bodies = {rank: bytearray() for rank in ranks}
        steps = {rank: read_frame(self._sockets[rank], bodies[rank], expected) for rank in ranks}
        self._run(steps, deadline)
        return [reordered(array("f", body)) for body in bodies.values()]

    def _run(self, steps: dict[int, Steps], deadline: float | None) -> None:
        """Run each rank's generator to its end. Any failure closes the transport."""
        if self._closed:
            raise TransportError("the transport is closed")
        ready = list(steps)
        try:
            with selectors.DefaultSelector() as selector:
                while steps:
                    for rank in ready:
                        if event := next(steps[rank], None):
                            selector.register(self._sockets[rank], event, rank)
                        else:
                            del steps[rank]
                    if steps:
                        rank = min(steps)  # If the wait times out, the error names this rank.
                        ready = [key.data for key in wait(selector, deadline)]
                        for rank in ready:
                            selector.unregister(self._sockets[rank])
        except (OSError, TransportError) as error:
            # Closing tells the peers of the failure, and keeps stale frames out of later rounds.
            self.close()
            raise TransportError(f"rank {rank}: {error}") from error


class Aggregator:
    """Wraps a transport for training code, which needs only the all-reduce."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def allreduce_sum(self, gradients: array[float]) -> None:
        self._transport.allreduce_sum(gradients)


def loopback_pair(timeout: float | None = None) -> tuple[Transport, Transport]:
    """Return a coordinator and a worker that are connected to each other."""
    try:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            # The kernel queues the connection, so the worker need not wait for an accept.
            worker = Transport.worker(f"127.0.0.1:{listener.getsockname()[1]}", 1, 2, timeout)
            try:
                workers = admit(listener, 2, deadline_after(timeout))
            except BaseException:
                worker.close()
                raise
    except OSError as error:
        raise TransportError(f"the join failed: {error}") from error
    return Transport(0, 2, workers, timeout), worker


def admit(
    listener: socket.socket, world_size: int, deadline: float | None
) -> dict[int, socket.socket]:
    """Accept connections until every worker has announced itself, and return them by rank.

    All new connections are read at once, so that a silent client cannot block the join.
    """
    workers: dict[int, socket.socket] = {}
    newcomers: dict[socket.socket, bytes] = {}
    selector = selectors.DefaultSelector()
    listener.setblocking(False)
    selector.register(listener, selectors.EVENT_READ, listener)
    try:
        while len(workers) + 1 < world_size:
            connection = wait(selector, deadline)[-1].data
            if connection is listener:
                with suppress(BlockingIOError, ConnectionError):
                    connection, _ = listener.accept()
                    newcomers[connection] = b""
                    selector.register(connection, selectors.EVENT_READ, connection)
                continue
            piece = b""
            with suppress(ConnectionError):
                piece = connection.recv(4 - len(newcomers[connection]))
            newcomers[connection] += piece
            if piece and len(newcomers[connection]) < 4:
                continue
            selector.unregister(connection)
            rank = int.from_bytes(newcomers[connection], "little")
            if not piece or rank >= FIRST_STRAY_RANK:
                connection.close()
            elif not 0 < rank < world_size:
                raise TransportError(f"invalid worker rank {rank}")
            elif rank in workers:
                raise TransportError(f"two workers announced rank {rank}")
            else:
                workers[rank] = connection
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            del newcomers[connection]
    except TimeoutError as error:
        missing = [rank for rank in range(1, world_size) if rank not in workers]
        raise TransportError(f"timed out waiting for ranks {missing} to join") from error
    finally:
        selector.close()
        failed = len(workers) + 1 < world_size
        for connection in [*newcomers, *(workers.values() if failed else ())]:
            connection.close()
    return workers


def write(connection: socket.socket, frame: bytes) -> Steps:
    rest = memoryview(frame)
    while rest:
        yield selectors.EVENT_WRITE
        with suppress(BlockingIOError):
            rest = rest[connection.send(rest) :]


def read(connection: socket.socket, into: bytearray, size: int) -> Steps:
    """Read until `into` has `size` bytes. It grows as they arrive, so a huge count is harmless."""
    while len(into) < size:
        yield selectors.EVENT_READ
        with suppress(BlockingIOError):
            piece = connection.recv(min(size - len(into), CHUNK_SIZE))
            if not piece:
                raise TransportError("the stream ended")
            into += piece


def read_frame(connection: socket.socket, body: bytearray, expected: int | None) -> Steps:
    header = bytearray()
    yield from read(connection, header, 4)
    count = int.from_bytes(header, "little")
    if expected not in (None, count):
        raise TransportError(f"allreduce length mismatch: expected {expected}, got {count}")
    yield from read(connection, body, 4 * count)


def hang_up(connection: socket.socket) -> None:
    """Discard unread input, and close the connection.

    A close with unread input resets the connection, which drops frames not yet delivered.
    """
    # The socket is non-blocking, so `recv` raises once no input is left.
    with connection, suppress(OSError):
        for _ in range(MAX_DRAINED_CHUNKS):
            if not connection.recv(CHUNK_SIZE):
                break


def reordered(values: array[float]) -> array[float]:
    """Convert `values` in place between this machine's byte order and the wire's."""
    if sys.byteorder != VALUE_ORDER:
        values.byteswap()
    return values


def deadline_after(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + timeout


def wait(selector: selectors.BaseSelector, deadline: float | None) -> list[selectors.SelectorKey]:
    while deadline is None or time.monotonic() < deadline:
        if events := selector.select(None if deadline is None else deadline - time.monotonic()):
            return [key for key, _ in events]
    raise TimeoutError("timed out")


def split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise OSError("the address is not HOST:PORT")
    return host.strip("[]"), int(port)


def check_world_size(world_size: int) -> None:
    if world_size <= 0:
        raise TransportError("world_size must be > 0")
    if world_size > MAX_WORLD_SIZE:
        raise TransportError(f"world_size {world_size} is over the limit of {MAX_WORLD_SIZE}")
