"""The coordinator's side of joining: listen, and accept one worker for each rank."""

import contextlib
import errno
import itertools
import resource
import select
import socket
from collections import deque
from dataclasses import dataclass

from tcpreduce import sockets
from tcpreduce.address import Endpoint, format_address, parse_address, resolve_in_time
from tcpreduce.connection import Connection
from tcpreduce.deadline import TICK_MS, Deadline, log
from tcpreduce.errors import RankError, TransportError, TransportTimeoutError
from tcpreduce.wire import WORD_SIZE, check_worker_rank, decode_word, is_stray

_OUT_OF_DESCRIPTORS = {errno.EMFILE, errno.ENFILE}
_NO_SUCH_ADDRESS_HERE = {errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT}
# These errors belong to one new connection, although accept(2) reports them on the listener.
_NEW_CONNECTION_FAILED = {
    getattr(errno, name, None)
    for name in (
        *("EHOSTDOWN", "EHOSTUNREACH", "ENETDOWN", "ENETRESET", "ENETUNREACH", "ENONET"),
        *("ENOPROTOOPT", "EOPNOTSUPP", "EPERM", "EPROTO", "ETIMEDOUT"),
    )
} - {None}
_ACCEPTS_PER_PASS = 1024
_MAX_LISTED_IN_MESSAGE = 16
_WAIT_WHEN_OUT_OF_DESCRIPTORS_MS = 1000


def accept_workers(address: str, world_size: int, deadline: Deadline) -> list[Connection]:
    """Listen until every worker has joined, and return their connections in rank order."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit != resource.RLIM_INFINITY and world_size > limit:
        raise TransportError(
            f"a world of {world_size} needs more than the {limit} file descriptors that this "
            "process may open; raise the limit with `ulimit -n`"
        )
    with contextlib.ExitStack() as stack:
        try:
            if world_size == 1:
                parse_address(address)
                return []
            listeners = _listen_on_all(resolve_in_time(address, deadline), stack)
        except TransportTimeoutError as error:
            raise TransportTimeoutError(f"coordinator failed to bind {address}: {error}") from None
        except (OSError, ValueError) as error:
            raise TransportError(f"coordinator failed to bind {address}: {error}") from error
        return WorkerAcceptor(listeners, world_size).accept_all(deadline)


def _listen_on_all(endpoints: list[Endpoint], stack: contextlib.ExitStack) -> list[socket.socket]:
    listeners = []
    for endpoint in endpoints:
        try:
            listeners.append(stack.enter_context(listen(endpoint)))
        except OSError as error:
            # A name may resolve to an address family that this host lacks. A busy port is never
            # skipped, because workers would join the program that holds it.
            nothing_left = not listeners and endpoint is endpoints[-1]
            if nothing_left or error.errno not in _NO_SUCH_ADDRESS_HERE:
                raise
    return listeners


def listen(endpoint: Endpoint) -> socket.socket:
    listener = sockets.open_socket(endpoint.family)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if endpoint.family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        listener.bind(endpoint.sockaddr)
        listener.listen(65535)  # The kernel lowers the backlog to its own maximum.
        listener.setblocking(False)
    except BaseException:
        listener.close()
        raise
    return listener


@dataclass
class _PendingConnection:
    """A connection that has not announced its rank yet."""

    sock: socket.socket
    origin: str
    announcement: bytes = b""


class WorkerAcceptor:
    """Accepts workers. It polls all connections together, so a silent client blocks no other."""

    def __init__(self, listeners: list[socket.socket], world_size: int) -> None:
        self._listeners = {listener.fileno(): listener for listener in listeners}
        self._world_size = world_size
        self._pending: dict[int, _PendingConnection] = {}
        self._workers: dict[int, Connection] = {}
        self._dropped: deque[str] = deque(maxlen=_MAX_LISTED_IN_MESSAGE)

    def __str__(self) -> str:
        """Name the ranks that have yet to join, for the messages of `Deadline.check`."""
        missing = (rank for rank in range(1, self._world_size) if rank not in self._workers)
        named = [f"rank {rank}" for rank in itertools.islice(missing, _MAX_LISTED_IN_MESSAGE)]
        more = self._missing_count() - len(named)
        return ", ".join(named) + (f" and {more} more" if more else "") + " to join"

    def accept_all(self, deadline: Deadline) -> list[Connection]:
        try:
            while self._missing_count():
                deadline.check(self)
                self._handle_ready([*self._pending, *self._listeners], TICK_MS)
            self._drop_silent()
        except BaseException as error:
            for worker in self._workers.values():
                worker.close()
            self._drop_silent()
            if isinstance(error, TransportTimeoutError) and self._dropped:
                dropped = "; ".join(self._dropped)
                raise TransportTimeoutError(f"{error}; dropped {dropped}") from None
            raise
        return [self._workers[rank] for rank in range(1, self._world_size)]

    def _missing_count(self) -> int:
        return self._world_size - 1 - len(self._workers)

    def _handle_ready(self, descriptors: list[int], timeout_ms: int) -> bool:
        """Wait for events on the descriptors and handle them. Return whether there were any."""
        poller = select.poll()
        for descriptor in descriptors:
            poller.register(descriptor, select.POLLIN)
        ready = poller.poll(timeout_ms)
        for descriptor, _ in ready:
            if descriptor in self._pending:
                self._read_announcement(self._pending[descriptor])
            elif descriptor in self._listeners:
                self._accept_some(self._listeners[descriptor])
        return bool(ready)

    def _accept_some(self, listener: socket.socket) -> None:
        has_connection = sockets.poller_for(listener, select.POLLIN).poll
        # Each pass polls every pending connection, so one accept per pass would be quadratic.
        for _ in range(_ACCEPTS_PER_PASS):
            # With no descriptor left, accept fails even if no connection is waiting.
            if not self._missing_count() or not has_connection(0):
                return
            try:
                sock, origin = listener.accept()
            except BlockingIOError:
                return
            except OSError as error:
                self._handle_accept_error(error)
                return
            if not origin:  # macOS gives no address if the client has already reset.
                sock.close()
                self._note_dropped("a connection that was gone when it was accepted")
                continue
            sockets.keep_from_children(sock)
            pending = self._pending[sock.fileno()] = _PendingConnection(
                sock, format_address(*origin[:2])
            )
            self._read_announcement(pending)

    def _handle_accept_error(self, error: OSError) -> None:
        """Recover from an error of accept(2), or raise if the join cannot go on."""
        if isinstance(error, ConnectionError) or error.errno in _NEW_CONNECTION_FAILED:
            self._note_dropped(f"a connection that failed as it was accepted ({error})")
        elif error.errno not in _OUT_OF_DESCRIPTORS or not self._pending:
            raise TransportError(
                f"coordinator accept failed while waiting for {self}: {error}"
            ) from error
        elif not self._handle_ready(list(self._pending), _WAIT_WHEN_OUT_OF_DESCRIPTORS_MS):
            self._drop_silent()

    def _read_announcement(self, pending: _PendingConnection) -> None:
        try:
            if not pending.announcement:
                sockets.configure_stream(pending.sock)
            # Read only the rank, since frames may follow at once.
            piece = pending.sock.recv(WORD_SIZE - len(pending.announcement))
        except BlockingIOError:
            return
        except OSError as error:
            self._drop(pending, f"failed ({error})")
            return
        pending.announcement += piece
        if not piece:
            self._drop(pending, "closed without announcing a rank")
        elif len(pending.announcement) == WORD_SIZE:
            self._add_worker(pending)

    def _add_worker(self, pending: _PendingConnection) -> None:
        rank = decode_word(pending.announcement)
        if is_stray(pending.announcement, self._world_size):
            self._drop(pending, f"sent {pending.announcement!r}, an invalid worker rank {rank}")
            return
        del self._pending[pending.sock.fileno()]
        try:
            check_worker_rank(rank, self._world_size)
            if rank in self._workers:
                raise RankError(f"duplicate worker rank {rank}: it has already joined")
        except RankError as error:
            pending.sock.close()
            raise RankError(f"{error} (announced from {pending.origin})") from None
        self._workers[rank] = Connection(pending.sock, rank)

    def _drop(self, pending: _PendingConnection, reason: str) -> None:
        del self._pending[pending.sock.fileno()]
        pending.sock.close()
        self._note_dropped(f"a connection from {pending.origin} that {reason}")

    def _note_dropped(self, connection: str) -> None:
        self._dropped.append(connection)
        log.warning("dropped %s", connection)

    def _drop_silent(self) -> None:
        for pending in list(self._pending.values()):
            self._drop(pending, "stayed silent")
