"""The listening socket of a scripted coordinator."""

import socket
from collections.abc import Callable

from conformance.network.buffers import keep_buffers_small
from conformance.system.leases import family_of
from conformance.system.loop import Loop
from conformance.system.processes import close_now


class Listener:
    def __init__(
        self,
        loop: Loop,
        host: str,
        port: int,
        on_connection: Callable[[socket.socket], None],
        *,
        small_buffers: bool,
    ) -> None:
        self._loop = loop
        self._on_connection = on_connection
        self._socket = socket.create_server((host, port), family=family_of(host))
        self._socket.setblocking(False)
        if small_buffers:
            keep_buffers_small(self._socket)
        loop.watch(self._socket.fileno(), read=self._accept)

    def close(self) -> None:
        self._loop.watch(self._socket.fileno())
        close_now(self._socket)

    def _accept(self) -> None:
        try:
            connection, _ = self._socket.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        self._on_connection(connection)
