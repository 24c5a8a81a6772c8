"""A scripted peer: a raw socket that plays the other side, well or badly."""

import socket
import struct
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from conformance.model.events import KEPT_BYTES, Ended, Recorder, Stalled, Wrote
from conformance.model.violation import Check, Stream, fail
from conformance.spec.arrays import Bits
from conformance.spec.decoder import Decoder
from conformance.spec.oracle import frame, u32
from conformance.system import sock_diag
from conformance.system.loop import Condition, Loop

_INBOX_LIMIT = 2**26
_READ_SIZE = 2**18
# How long a reader gets to take our bytes. Running out only makes a case gentler.
_SETTLE_SECONDS = 0.1
_BLIND_SETTLE_SECONDS = 0.003
_FILLING_BYTES = 2**14
_STALL_SECONDS = 0.08


class ScriptedPeer:
    """Writes are queued and reads are eager, so that no peer ever blocks another."""

    def __init__(
        self, name: str, connection: socket.socket, decoder: Decoder, loop: Loop, recorder: Recorder
    ) -> None:
        self.name = name
        self.decoder = decoder
        self.inbox = decoder.pending
        self.loop = loop
        self.recorder = recorder
        self.ended = False
        self._socket = connection
        self._outbox: deque[memoryview] = deque()
        self._reading = True
        self._was_ignored = False
        self._first_arrival = 0.0
        connection.setblocking(False)
        # macOS refuses this on a connection that is already reset.
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._update_watch()

    def write(self, data: bytes, meaning: str | None = "") -> None:
        if data and not self.ended:
            self.recorder.add(Wrote(self.name, data[:KEPT_BYTES], len(data), meaning))
            self.loop.allow_for(len(data) // 4)
            self._outbox.append(memoryview(data))
            self._send()

    def announce(self, rank: int) -> None:
        self.write(u32(rank), f"rank {rank}")

    def send_frame(self, values: Bits) -> None:
        self.write(frame(values), None)

    def write_in_pieces(self, data: bytes, cuts: Iterable[int]) -> None:
        """Let the other side read each piece before the next is written."""
        start = 0
        for end in [*cuts, len(data)]:
            if start:
                self.settle()
            self.write(data[start:end], f"bytes {start} to {end - 1} of {len(data)}")
            start = end

    def flush(self) -> None:
        if not self.loop.wait(lambda: not self._outbox):
            seen = f"nothing was read for {self.loop.last_wait}"
            expected = f"the bytes of {self.name} to be read"
            fail(Check.READING, "hang", expected, seen, stream=self.stream())

    def settle(self, seconds: float = _SETTLE_SECONDS) -> None:
        """Give the other side the chance to read what was written. It need not take it."""
        if self.ended:
            return
        if self._was_ignored or sock_diag.unread_bytes(self._socket) is None:
            self.loop.pause(min(seconds, _BLIND_SETTLE_SECONDS))
        else:
            self.loop.poll(seconds, self._is_all_read)
        self._was_ignored = not self._is_all_read()

    def stop_reading(self) -> None:
        self._set_reading(False)

    def resume_reading(self) -> None:
        self._set_reading(True)

    def stall(self, until: Condition) -> None:
        """Having stopped reading, wait until the writer has had time to fill every buffer."""

        def is_filling() -> bool:
            with suppress(BlockingIOError):
                return len(self._socket.recv(_FILLING_BYTES, socket.MSG_PEEK)) == _FILLING_BYTES
            return False

        with suppress(OSError):
            self.loop.wait(lambda: until() or self._reading or is_filling())
        self.loop.pause(_STALL_SECONDS, until)

    def shrink_send_buffer(self) -> None:
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _READ_SIZE)

    def half_close(self) -> None:
        self.flush()
        self.recorder.add(Ended(self.name, "half-close"))
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.flush()
        self.recorder.add(Ended(self.name, "close"))
        self._end()

    def reset(self) -> None:
        self.flush()
        self.recorder.add(Ended(self.name, "reset"))
        self.abort()

    def abort(self) -> None:
        """End the connection with a reset, which leaves no port in TIME_WAIT."""
        with suppress(OSError):
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._end()

    def stream(self, expected: bytes = b"") -> Stream:
        """What has arrived and has not been taken, as evidence."""
        return Stream(self.name, expected, bytes(self.inbox), self._first_arrival)

    def receive(self) -> None:
        """Take in what has arrived, without waiting."""
        if self.ended:
            return
        try:
            chunk = self._socket.recv(_READ_SIZE)
        except BlockingIOError:
            return
        except OSError:
            chunk = b""
        if not chunk:
            self.recorder.add(Ended(self.name, "by the other side"))
            # A graceful close may be waiting for ours.
            self._end()
            return
        self.loop.note_progress(len(chunk))
        if not self.inbox:
            self._first_arrival = time.monotonic()
        self.decoder.feed(chunk)
        self._update_watch()

    def _set_reading(self, reading: bool) -> None:
        if reading != self._reading:
            self.recorder.add(Stalled(self.name, is_stalled=not reading))
        self._reading = reading
        self._update_watch()

    def _is_all_read(self) -> bool:
        return self.ended or not (self._outbox or sock_diag.unread_bytes(self._socket))

    def _send(self) -> None:
        try:
            sent = self._socket.send(self._outbox[0])
        except BlockingIOError:
            sent = 0
        except OSError:
            # Hanging up is legal after an error. If it was not, a reply will show it.
            self._outbox.clear()
            sent = 0
        if sent:
            self.loop.note_progress(sent)
            if rest := self._outbox.popleft()[sent:]:
                self._outbox.appendleft(rest)
        self._update_watch()

    def _update_watch(self) -> None:
        if not self.ended:
            has_room = self._reading and len(self.inbox) < _INBOX_LIMIT
            self.loop.watch(
                self._socket.fileno(),
                read=self.receive if has_room else None,
                write=self._send if self._outbox else None,
            )

    def _end(self) -> None:
        if not self.ended:
            self.ended = True
            self._outbox.clear()
            self.loop.watch(self._socket.fileno())
            self._socket.close()
