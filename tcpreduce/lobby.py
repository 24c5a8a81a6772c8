"""The coordinator's side of joining: listen, and admit one worker for each rank."""

import contextlib
import errno
import itertools
import resource
import select
import socket
from collections import deque
from dataclasses import dataclass

from tcpreduce import sockets
from tcpreduce.address import Endpoint, format_address, parse_address, resolve
from tcpreduce.connection import Connection
from tcpreduce.deadline import TICK_MS, Deadline, log
from tcpreduce.errors import RankError, TransportError, TransportTimeoutError
from tcpreduce.wire import MAX_WORLD_SIZE, WORD_SIZE, check_worker_rank, decode_word

_OUT_OF_DESCRIPTORS = {errno.EMFILE, errno.ENFILE}
_NO_SUCH_ADDRESS_HERE = {errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT}
_NAMED_IN_A_MESSAGE = 16
_PATIENCE_WHEN_FULL_MS = 1000


def gather_workers(address: str, world_size: int, deadline: Deadline) -> list[Connection]:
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
            listeners = _listen_on_all(resolve(address), stack)
        except (OSError, ValueError) as error:
            raise TransportError(f"coordinator failed to bind {address}: {error}") from error
        return Lobby(listeners, world_size).fill(deadline)


def _listen_on_all(endpoints: list[Endpoint], stack: contextlib.ExitStack) -> list[socket.socket]:
    listeners = []
    for endpoint in endpoints:
        try:
            listeners.append(stack.enter_context(listen(endpoint)))
        except OSError as error:
            # A name may include a family that this host lacks. A busy port is never skipped:
            # workers would join whoever holds it.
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
        listener.listen(65535)  # the kernel lowers this to its own maximum
        listener.setblocking(False)
    except BaseException:
        listener.close()
        raise
    return listener


@dataclass
class _Caller:
    """A connection that has not yet said which rank it is."""

    sock: socket.socket
    origin: str
    announcement: bytes = b""


class Lobby:
    """Hears all callers at once, so that a silent one holds up nobody."""

    def __init__(self, listeners: list[socket.socket], world_size: int) -> None:
        self._listeners = {listener.fileno(): listener for listener in listeners}
        self._world_size = world_size
        self._callers: dict[int, _Caller] = {}
        self._workers: dict[int, Connection] = {}
        self._strays: deque[str] = deque(maxlen=_NAMED_IN_A_MESSAGE)

    def __str__(self) -> str:
        """What the lobby is waiting for."""
        missing = (rank for rank in range(1, self._world_size) if rank not in self._workers)
        named = [f"rank {rank}" for rank in itertools.islice(missing, _NAMED_IN_A_MESSAGE)]
        more = self._vacancies() - len(named)
        return ", ".join(named) + (f" and {more} more" if more else "") + " to join"

    def fill(self, deadline: Deadline) -> list[Connection]:
        try:
            while self._vacancies():
                deadline.check(self)
                self._serve([*self._callers, *self._listeners], TICK_MS)
            self._drop_silent()
        except BaseException as error:
            for worker in self._workers.values():
                worker.close()
            self._drop_silent()
            if isinstance(error, TransportTimeoutError) and self._strays:
                raise TransportTimeoutError(f"{error}; dropped {'; '.join(self._strays)}") from None
            raise
        return [self._workers[rank] for rank in range(1, self._world_size)]

    def _vacancies(self) -> int:
        return self._world_size - 1 - len(self._workers)

    def _serve(self, descriptors: list[int], timeout_ms: int) -> bool:
        poller = select.poll()
        for descriptor in descriptors:
            poller.register(descriptor, select.POLLIN)
        ready = poller.poll(timeout_ms)
        for descriptor, _ in ready:
            if descriptor in self._callers:
                self._hear(self._callers[descriptor])
            elif descriptor in self._listeners and self._vacancies():
                self._accept(self._listeners[descriptor])
        return bool(ready)

    def _accept(self, listener: socket.socket) -> None:
        try:
            sock, origin = listener.accept()
        except (BlockingIOError, ConnectionError):
            return  # the caller gave up first
        except OSError as error:
            if error.errno not in _OUT_OF_DESCRIPTORS or not self._callers:
                raise TransportError(
                    f"coordinator accept failed while waiting for {self}: {error}"
                ) from error
            if not self._serve(list(self._callers), _PATIENCE_WHEN_FULL_MS):
                self._drop_silent()
            return
        caller = _Caller(sockets.keep_from_children(sock), format_address(*origin[:2]))
        self._callers[sock.fileno()] = caller
        self._hear(caller)

    def _hear(self, caller: _Caller) -> None:
        try:
            if not caller.announcement:
                sockets.configure_stream(caller.sock)
            # Not a byte more: frames may follow at once.
            piece = caller.sock.recv(WORD_SIZE - len(caller.announcement))
        except BlockingIOError:
            return
        except OSError as error:
            self._drop(caller, f"failed ({error})")
            return
        caller.announcement += piece
        if not piece:
            self._drop(caller, "closed without announcing a rank")
        elif len(caller.announcement) == WORD_SIZE:
            self._admit(caller)

    def _admit(self, caller: _Caller) -> None:
        rank = decode_word(caller.announcement)
        if rank >= MAX_WORLD_SIZE:
            self._drop(caller, f"sent {caller.announcement!r}, an invalid worker rank {rank}")
            return
        del self._callers[caller.sock.fileno()]
        try:
            check_worker_rank(rank, self._world_size)
            if rank in self._workers:
                raise RankError(f"duplicate worker rank {rank}: it has already joined")
        except RankError as error:
            caller.sock.close()
            raise RankError(f"{error} (announced from {caller.origin})") from None
        self._workers[rank] = Connection(caller.sock, rank)

    def _drop(self, caller: _Caller, reason: str) -> None:
        del self._callers[caller.sock.fileno()]
        caller.sock.close()
        self._strays.append(f"a connection from {caller.origin} that {reason}")
        log.warning("dropped %s", self._strays[-1])

    def _drop_silent(self) -> None:
        for caller in list(self._callers.values()):
            self._drop(caller, "stayed silent")
