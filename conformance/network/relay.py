"""A relay for one TCP connection on loopback, which can delay, pace or break its streams."""

import bisect
import socket
import struct
from collections.abc import Callable
from contextlib import suppress

from conformance.network.timers import Timers
from conformance.system.loop import Handler, Loop

BUFFER_BYTES = 2**17


class Relay:
    """Listens on `port`, and connects the first client to the socket `server`.

    The flow `up` carries the client's bytes to the server, and `down` carries the server's back.
    """

    def __init__(self, loop: Loop, timers: Timers, server: socket.socket) -> None:
        self.loop, self.timers = loop, timers
        self.up, self.down = Flow(self), Flow(self)
        self.was_broken = False
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self._open = [self._listener]
        self.up.sink = self.down.source = self._adopt(server)
        loop.watch(self._listener.fileno(), read=self._accept)

    @property
    def is_open(self) -> bool:
        return bool(self._open)

    def reset(self) -> None:
        """Reset both connections, and drop the bytes that are on their way."""
        self.was_broken |= self.is_open
        for connection in self._open.copy():
            self._close(connection, abort=True)

    def cut(self, flow: "Flow") -> None:
        """End a flow as if its writer had died. The reader sees an orderly end of the stream."""
        if self.is_open:
            self._close(flow.sink)
            self.reset()

    def update(self) -> None:
        """Tell the loop which sockets to watch, and close both once both flows have finished."""
        if not self.is_open or self._listener in self._open:
            return
        for outward, inward in ((self.up, self.down), (self.down, self.up)):
            if outward.is_finished and inward.is_finished:
                self._close(outward.source)
            else:
                read = outward.read if outward.wants_to_read else None
                write = inward.write if inward.wants_to_write else None
                self.loop.watch(outward.source.fileno(), read, write)

    def _accept(self) -> None:
        with suppress(BlockingIOError, ConnectionAbortedError):
            self.up.source = self.down.sink = self._adopt(self._listener.accept()[0])
            self._close(self._listener)
            self.update()

    def _adopt(self, connection: socket.socket) -> socket.socket:
        self._open.append(connection)
        connection.setblocking(False)
        # macOS refuses this option on a connection that is already reset.
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def _close(self, connection: socket.socket, *, abort: bool = False) -> None:
        self._open.remove(connection)
        self.loop.watch(connection.fileno())
        if abort:
            with suppress(OSError):
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.close()


class Flow:
    """One direction of a relay. A close or a reset is passed on after the bytes before it."""

    source: socket.socket
    sink: socket.socket

    def __init__(self, relay: Relay) -> None:
        # This is called with each piece as it is read.
        self.inspect: Callable[[bytes], None] = lambda piece: None
        self.delivered = 0
        # A flow has ended once its source has ended, and is finished once its sink has been told.
        self.has_ended = self.is_finished = False
        self._relay = relay
        self._buffer = bytearray()
        self._marks: list[tuple[int, Handler]] = []
        self._pieces: list[tuple[int, float]] = []
        self._holds = 0
        self._was_reset = False

    @property
    def wants_to_read(self) -> bool:
        return not (self._holds or self.has_ended) and len(self._buffer) < BUFFER_BYTES

    @property
    def wants_to_write(self) -> bool:
        return not (self._holds or self.is_finished) and bool(self._buffer or self.has_ended)

    def at(self, offset: int, action: Handler) -> None:
        """Call `action` when the byte at `offset` has arrived and is the next to be passed on."""
        bisect.insort(self._marks, (offset, action), key=lambda mark: mark[0])

    def hold(self, seconds: float) -> None:
        """Neither read nor write for this long."""
        self._holds += 1
        self._relay.timers.after(seconds, self._release)
        self._relay.update()

    def pace(self, size: int, seconds: float, times: int) -> None:
        """Pass on the next `times` pieces with at most `size` bytes each, pausing after each."""
        self._pieces = [(size, seconds)] * times

    def read(self) -> None:
        self._take_in()
        self._relay.update()

    def write(self) -> None:
        # Frames that have piled up during a hold go out in one piece.
        self._take_in()
        while self._buffer and self._marks and self._marks[0][0] <= self.delivered:
            _, action = self._marks.pop(0)
            action()
        if self._relay.is_open and self.wants_to_write:
            try:
                self._pass_on()
            except BlockingIOError:
                pass
            except OSError:
                self._relay.reset()
        self._relay.update()

    def _take_in(self) -> None:
        if not self.wants_to_read:
            return
        try:
            piece = self.source.recv(BUFFER_BYTES - len(self._buffer))
        except BlockingIOError:
            return
        except OSError:
            piece, self._was_reset = b"", True
        self.has_ended = not piece
        self.inspect(piece)
        self._buffer += piece

    def _pass_on(self) -> None:
        if self._buffer:
            size, pause = self._pieces.pop() if self._pieces else (BUFFER_BYTES, 0)
            if self._marks:
                size = min(size, self._marks[0][0] - self.delivered)
            sent = self.sink.send(self._buffer[:size])
            del self._buffer[:sent]
            self.delivered += sent
            self._relay.loop.note_progress(sent)
            if pause:
                self.hold(pause)
        elif self._was_reset:
            self._relay.reset()
        else:
            self.sink.shutdown(socket.SHUT_WR)
            self.is_finished = True

    def _release(self) -> None:
        self._holds -= 1
        self._relay.update()
