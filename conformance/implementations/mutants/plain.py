"""A correct port, split into small methods so that a mutant can override any single step.

It shares no code with the reference. Interop uses it as the side that is known to be right.
A *share* is a frame that a rank receives in an all-reduce. A *stray* is a connection from something
other than a worker.
"""

import select
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from conformance.implementations.serving import Floats

Socket = socket.socket

_ENDED = getattr(select, "POLLRDHUP", select.POLLHUP)


class PortError(Exception):
    pass


def read_now(connection: Socket, most: int, flags: int = 0) -> bytes:
    """Return up to `most` bytes that have already arrived, or b"" if there are none."""
    try:
        connection.setblocking(False)
        return connection.recv(most, flags)
    except OSError:
        return b""


class Plain:
    rank = 0
    world_size: int | None = None
    backlog = 512
    first_stray_rank = 2**16

    def __init__(self, timeout: float | None = None) -> None:
        self.timeout = timeout
        self.restart_deadline()
        self.peers: list[Socket] = []
        # `close` closes these sockets too, so a mutant may add its own.
        self.accepted: list[Socket] = []
        # During a round, `awaited` holds the workers whose frames the coordinator has not begun to
        # read. `on_end` is called if such a worker's stream ends while another is being read.
        self.awaited: list[Socket] = []
        self.on_end: Callable[[Socket], None] = lambda connection: None

    # Joining

    def coordinate(self, address: str, size: int) -> None:
        self.check_world_size(size)
        self.world_size = size
        try:
            listener = self.listen(*self.parse_address(address))
        except OSError as error:
            raise PortError(f"coordinator failed to bind {address}: {error}") from None
        with listener, self.call():
            self.peers = self.arrange(self.gather(listener, size))
            self.joined()

    def work(self, address: str, rank: int, size: int) -> None:
        self.check_worker_rank(rank)
        self.rank, self.world_size = rank, size
        try:
            self.peers = [self.connect(*self.parse_address(address))]
        except OSError as error:
            raise PortError(f"worker rank {rank} failed to connect to {address}: {error}") from None
        with self.call():
            self.announce()
            self.joined()

    def joined(self) -> None:
        """Do nothing. A mutant overrides this to act once the join has succeeded."""

    def check_world_size(self, size: int) -> None:
        if not 0 < size <= 2**16:
            raise PortError("world_size must be > 0, and at most 2^16")

    def check_worker_rank(self, rank: int) -> None:
        if not 0 < rank < 2**32:
            raise PortError("worker rank must be > 0; use coordinator() for rank 0")

    def parse_address(self, address: str) -> tuple[str, int]:
        host, _, port = address.rpartition(":")
        return host.strip("[]"), int(port)

    def listen(self, host: str, port: int) -> Socket:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=self.backlog)

    def connect(self, host: str, port: int) -> Socket:
        return self.tuned(socket.create_connection((host, port)))

    def tuned(self, connection: Socket) -> Socket:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def announce(self) -> None:
        self.write(self.peers[0], self.encode_rank(self.rank))

    def gather(self, listener: Socket, size: int) -> dict[int, Socket]:
        """Accept connections until every worker has announced itself, and return them by rank."""
        slots: dict[int, Socket] = {}
        unannounced: list[Socket] = []
        while not self.is_full(slots, size):
            missing = (rank for rank in range(1, min(size, 1000)) if rank not in slots)
            ready = self.first_readable([*unannounced, listener], f"rank {next(missing, 0)}")
            if ready is listener:
                unannounced.append(self.tuned(listener.accept()[0]))
                self.accepted.append(unannounced[-1])
                continue
            try:
                rank = self.read_rank(ready)
            except BlockingIOError:
                continue
            unannounced.remove(ready)
            if rank is not None:
                self.check_rank(rank, size)
                self.admit(slots, rank, ready)
        return slots

    def is_full(self, slots: dict[int, Socket], size: int) -> bool:
        return len(slots) >= size - 1

    def read_rank(self, connection: Socket) -> int | None:
        """Return the announced rank, or None if the connection is a stray.

        Raise BlockingIOError if fewer than four bytes have arrived. SO_RCVLOWAT then keeps the
        socket from being readable until the rest arrives or the stream ends.
        """
        try:
            is_second_try = connection.getsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT) > 1
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
            if len(connection.recv(4, socket.MSG_PEEK)) < 4 and not is_second_try:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 4)
                raise BlockingIOError
            rank = self.decode_rank(self.read(connection, 4))
        except (PortError, ConnectionError):
            return None
        return rank if rank < self.first_stray_rank else None

    def check_rank(self, rank: int, size: int) -> None:
        if not 0 < rank < size:
            raise PortError(f"invalid worker rank {rank}")

    def admit(self, slots: dict[int, Socket], rank: int, connection: Socket) -> None:
        if rank in slots:
            raise PortError(f"duplicate worker rank {rank}")
        slots[rank] = connection

    def arrange(self, slots: dict[int, Socket]) -> list[Socket]:
        return [slots[rank] for rank in sorted(slots)]

    # Bytes

    def encode_rank(self, rank: int) -> bytes:
        return rank.to_bytes(4, "little")

    def decode_rank(self, data: bytes) -> int:
        return int.from_bytes(data, "little")

    def encode_count(self, count: int) -> bytes:
        return count.to_bytes(4, "little")

    def read_count(self, connection: Socket) -> int:
        return int.from_bytes(self.read(connection, 4), "little")

    def encode_values(self, values: Floats) -> bytes:
        return values.astype("<f4").tobytes()

    def read_values(self, connection: Socket, count: int) -> Floats:
        return np.frombuffer(self.read(connection, 4 * count), "<f4").astype(np.float32)

    def encode_frame(self, values: Floats) -> bytes:
        return self.encode_count(len(values)) + self.encode_values(values)

    def write_frame(self, connection: Socket, values: Floats) -> None:
        self.write(connection, self.encode_frame(values))

    def read_frame(self, connection: Socket) -> Floats:
        return self.read_values(connection, self.read_count(connection))

    def write(self, connection: Socket, data: bytes) -> None:
        connection.settimeout(self.time_left())
        connection.sendall(data)

    def read(self, connection: Socket, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (piece := self.read_some(connection, size - len(data))):
                raise PortError(f"{self.name_of(connection)} closed the connection")
            data += piece
        return bytes(data)

    def read_some(self, connection: Socket, most: int) -> bytes:
        while self.awaited:
            ready = self.first_readable([connection], self.name_of(connection))
            if ready is connection:
                break
            self.on_end(ready)
        connection.settimeout(self.time_left())
        return connection.recv(min(most, 2**20))

    def first_readable(self, connections: Sequence[Socket], subject: str) -> Socket:
        """Wait for one of `connections` to be readable, or for an awaited worker's stream to end.

        Return that socket. `subject` is what a timeout's message says was being waited for.
        """
        poller = select.poll()
        for connection in self.awaited:
            poller.register(connection, _ENDED)
        for connection in connections:
            poller.register(connection, select.POLLIN)
        left = self.time_left()
        ready = {fd for fd, _ in poller.poll(None if left is None else left * 1000)}
        if not ready:
            raise PortError(f"timed out waiting for {subject}")
        return next(
            connection
            for connection in [*connections, *self.awaited]
            if connection.fileno() in ready
        )

    # Calls

    def send(self, index: int, values: Floats) -> None:
        connection = self.peer(index)
        with self.call():
            self.write_frame(connection, values)

    def recv(self, index: int) -> Floats:
        connection = self.peer(index)
        with self.call():
            return self.read_frame(connection)

    def allreduce_sum(self, data: Floats) -> None:
        with self.call(), np.errstate(all="ignore"):
            self.store(data, self.contribute(data) if self.rank else self.reduce(data))

    def close(self) -> None:
        for connection in self.peers + self.accepted:
            self.hang_up(connection)

    def hang_up(self, connection: Socket) -> None:
        # A close with unread input would reset the connection.
        read_now(connection, 2**17)
        connection.close()

    def contribute(self, data: Floats) -> Floats:
        """Do a worker's part of a round, and return the sum."""
        self.write_frame(self.peers[0], data)
        return self.read_share(self.peers[0], len(data))

    def reduce(self, data: Floats) -> Floats:
        """Do the coordinator's part of a round, and return the sum."""
        total = self.add_up([data, *self.in_order(self.collect(len(data)))])
        self.broadcast(total)
        return total

    def in_order(self, shares: dict[Socket, Floats]) -> list[Floats]:
        """Return the workers' values in the order in which they are added."""
        return [shares[connection] for connection in self.peers]

    def collect(self, length: int) -> dict[Socket, Floats]:
        """Read a frame from every worker, and return the values in order of arrival."""
        shares: dict[Socket, Floats] = {}

        def take(connection: Socket) -> None:
            self.awaited.remove(connection)
            try:
                shares[connection] = self.read_share(connection, length)
            except ConnectionError as error:
                raise PortError(f"{self.name_of(connection)}: {error}") from None

        self.awaited, self.on_end = list(self.peers), take
        try:
            while self.awaited:
                take(self.first_readable(self.awaited, self.name_of(self.awaited[0])))
        finally:
            self.awaited = []
        return shares

    def read_share(self, connection: Socket, length: int) -> Floats:
        values = self.read_frame(connection)
        self.check_length(connection, length, len(values))
        return values

    def check_length(self, connection: Socket, own: int, other: int) -> None:
        if own != other:
            sender = self.name_of(connection)
            raise PortError(f"allreduce length mismatch: expected {own}, got {other} from {sender}")

    def add_up(self, inputs: list[Floats]) -> Floats:
        total = inputs[0].copy()
        for values in inputs[1:]:
            total = self.add(total, values)
        return total

    def add(self, total: Floats, values: Floats) -> Floats:
        return total + values

    def broadcast(self, total: Floats) -> None:
        for connection in self.peers:
            self.write_frame(connection, total)

    def store(self, data: Floats, total: Floats) -> None:
        data[:] = total

    def peer(self, index: int) -> Socket:
        if index >= len(self.peers):
            raise PortError(f"peer index {index} out of range (have {len(self.peers)} peers)")
        return self.peers[index]

    def name_of(self, connection: Socket) -> str:
        if connection not in self.peers:
            return "a stranger"
        return f"rank {0 if self.rank else self.peers.index(connection) + 1}"

    def time_left(self) -> float | None:
        if self.timeout is None:
            return None
        if (left := self.deadline - time.monotonic()) <= 0:
            raise PortError("timed out")
        return left

    def restart_deadline(self) -> None:
        self.deadline = time.monotonic() + (self.timeout or 0)

    @contextmanager
    def call(self) -> Iterator[None]:
        """Wrap a join or a call: start its deadline, and turn any failure into a PortError."""
        self.restart_deadline()
        try:
            yield
        except (PortError, OSError, ValueError) as error:
            self.after_failure()
            raise PortError(str(error)) from None

    def after_failure(self) -> None:
        self.close()

    # Optional requests

    def aggregate(self, data: Floats) -> None:
        self.allreduce_sum(data)

    def pair_with(self, worker: "Plain") -> None:
        with self.listen("127.0.0.1", 0) as listener:
            worker.work(f"127.0.0.1:{listener.getsockname()[1]}", 1, 2)
            self.world_size = 2
            self.peers = self.arrange(self.gather(listener, 2))
            self.joined()
