"""Connects a scripted worker to a coordinator, which gives no sign of being ready."""

import errno
import socket
from collections.abc import Sequence
from contextlib import ExitStack

from conformance.model.violation import Check, fail
from conformance.network.buffers import keep_buffers_small
from conformance.system.leases import family_of
from conformance.system.loop import Condition, Loop

_NOT_LISTENING = (errno.ECONNREFUSED, errno.ECONNRESET)
_EAGER_SECONDS = 0.1


class Dialler:
    """Retries a connect until it succeeds, and hands over that very socket.

    A separate trial connection would not do, because the coordinator would take it for a worker.
    """

    def __init__(self, loop: Loop) -> None:
        self.backlog_overflowed = False
        self.small_buffers = False
        self._loop = loop

    def dial(
        self, hosts: Sequence[str], port: int, join_has_ended: Condition
    ) -> socket.socket | None:
        """Return a connection to one of the hosts, or None if the coordinator's join ends first."""
        connection: socket.socket | None = None

        def attempt() -> bool:
            nonlocal connection
            for host in hosts:
                if connection is None and not join_has_ended():
                    connection = self._connect_once(host, port, join_has_ended)
            return bool(connection or join_has_ended())

        # `poll` retries within milliseconds, so it goes first. `wait` retries less often.
        if not (self._loop.poll(_EAGER_SECONDS, attempt) or self._loop.wait(attempt)):
            seen = f"connecting was refused for {self._loop.last_wait}"
            fail(
                Check.LISTENER,
                "hang",
                f"the coordinator to listen on {hosts[0]}, port {port}",
                seen,
            )
        return connection

    def _connect_once(
        self, host: str, port: int, join_has_ended: Condition
    ) -> socket.socket | None:
        with ExitStack() as cleanup:
            connection = cleanup.enter_context(socket.socket(family_of(host)))
            connection.setblocking(False)
            if self.small_buffers:
                keep_buffers_small(connection)
            code = connection.connect_ex((host, port))
            if code == errno.EINPROGRESS:
                if not self._handshake_ends(connection, join_has_ended):
                    return None
                code = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if code and code not in _NOT_LISTENING:
                raise OSError(code, f"cannot connect to {host}: {errno.errorcode[code]}")
            # If the ephemeral range includes the leased port, a socket can connect to itself.
            if code or connection.getsockname()[1] == port:
                return None
            cleanup.pop_all()
            return connection

    def _handshake_ends(self, connection: socket.socket, join_has_ended: Condition) -> bool:
        """Wait for a pending connect to succeed or fail. Return False if the join ends first."""
        ended: list[bool] = []

        def is_over() -> bool:
            return bool(ended or join_has_ended())

        self._loop.watch(connection.fileno(), write=lambda: ended.append(True))
        try:
            if not self._loop.pause(_EAGER_SECONDS, until=is_over):
                # A full backlog drops our SYN, and the kernel repeats it after a second or more.
                self.backlog_overflowed = True
                if not self._loop.wait(is_over, factor=2):
                    seen = f"its backlog stayed full for {self._loop.last_wait}"
                    fail(Check.LISTENER, "hang", "the coordinator to accept a connection", seen)
        finally:
            self._loop.watch(connection.fileno())
        return bool(ended)
