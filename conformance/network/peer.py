"""A scripted peer: a raw socket with which the suite plays another rank, correctly or not."""

import socket
import struct
import sys
import time
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress

from conformance.model.events import KEPT_BYTES, BytesWritten, Ended, Recorder, Settled, Stalled
from conformance.model.violation import Check, fail
from conformance.network.receiver import Receiver
from conformance.spec.arrays import Bits
from conformance.spec.decoder import HEADER_BYTES, Decoder
from conformance.spec.oracle import frame, u32
from conformance.system import sock_diag
from conformance.system.loop import Condition, Handler, Loop
from conformance.system.processes import close_now

_INBOX_LIMIT = 2**26
_READ_SIZE = 2**18
# An idle port gets this long to read what a peer has written.
_SETTLE_SECONDS = 0.05
# It gets only this long if it left the previous bytes unread, or if its reads cannot be seen.
_SHORT_SETTLE_SECONDS = 0.003
# Once this many bytes wait unread, the port has begun to fill the connection's buffers.
_FILLING_BYTES = 2**14
_STALL_SECONDS = 0.03
_READS_PER_SIP = 3


class ScriptedPeer(Receiver):
    """Plays one rank. It queues its writes and reads eagerly, so no peer ever blocks another."""

    def __init__(
        self, name: str, connection: socket.socket, decoder: Decoder, loop: Loop, recorder: Recorder
    ) -> None:
        super().__init__(name, decoder, loop, recorder)
        self._socket = connection
        self._outbox: deque[memoryview] = deque()
        self._reading = True
        self._was_ignored = False
        self._when_written: Handler | None = None
        self._written = 0
        connection.setblocking(False)
        # macOS refuses this option on a connection that is already reset.
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._update_watch()

    def write(self, data: bytes, meaning: str | None = "") -> None:
        if data and not self.ended:
            self.recorder.add(BytesWritten(self.name, data[:KEPT_BYTES], len(data), meaning))
            self.loop.allow_for(len(data) // 4)
            self._written += len(data)
            self._outbox.append(memoryview(data))
            self._send()

    def announce(self, rank: int) -> None:
        self.write(u32(rank), f"rank {rank}")

    def send_frame(self, values: Bits) -> None:
        self.write(frame(values), None)

    def write_in_pieces(self, data: bytes, cuts: Iterable[int]) -> None:
        """Write `data` split at the offsets `cuts`, and let the port read each piece in turn."""
        start = 0
        for end in [*cuts, len(data)]:
            if start:
                self.settle()
            self.write(data[start:end], f"bytes {start} to {end - 1} of {len(data)}")
            start = end

    @property
    def is_writing(self) -> bool:
        return bool(self._outbox)

    def flush(self) -> None:
        """Wait until the kernel has taken every queued byte. Fail if the port stops reading."""
        self._await_reading(lambda: not self._outbox)

    def await_read(self, *, all_but: int) -> None:
        """Do `flush`, and wait until at most `all_but` bytes are in the port's receive queue."""
        self.flush()
        self._await_reading(lambda: (sock_diag.unread_bytes(self._socket) or 0) <= all_but)

    def when_written(self, action: Handler) -> None:
        """Call `action` once the kernel has taken every queued byte. This does not wait."""
        self._when_written = action
        if not self._outbox:
            action()

    def drop_unwritten(self) -> None:
        self._outbox.clear()

    def settle(self, seconds: float = _SETTLE_SECONDS) -> None:
        """Wait until the port has read what was written, or has been idle for `seconds`."""
        if self.ended:
            return
        can_see = sock_diag.unread_bytes(self._socket) is not None
        if self._was_ignored or not can_see:
            seconds = min(seconds, _SHORT_SETTLE_SECONDS)
        self._was_ignored = not self.loop.await_idle(seconds, lambda: can_see and self._is_read())

    def await_effect(self, seconds: float = _SETTLE_SECONDS) -> None:
        """Wait as `settle` does, and then until the port has acted on what it read."""
        self.settle(seconds)
        if not self._was_ignored:
            self.loop.await_idle()
        self.recorder.add(Settled(self.name))

    def bytes_not_taken(self) -> int:
        """Count the bytes in the port's receive queue. If it is hidden, count all written."""
        unread = sock_diag.unread_bytes(self._socket)
        return self._written if unread is None else unread

    def stop_reading(self) -> None:
        self._set_reading(False)

    def resume_reading(self) -> None:
        self._set_reading(True)

    def stall(self, until: Condition) -> float | None:
        """Wait until the port's writes have filled every buffer, or `until` holds.

        Call `stop_reading` first. Return a time at which the port's writes were not yet blocked, or
        None if the port hangs without filling the buffers.
        """
        previous_look = last_look = time.monotonic()

        def is_filling() -> bool:
            nonlocal previous_look, last_look
            previous_look, last_look = last_look, time.monotonic()
            with suppress(BlockingIOError):
                return len(self._socket.recv(_FILLING_BYTES, socket.MSG_PEEK)) == _FILLING_BYTES
            return False

        with suppress(OSError):
            if not self.loop.wait(lambda: until() or self._reading or is_filling()):
                return None
        self.loop.await_idle(_STALL_SECONDS, until)
        return previous_look

    def read_slowly_until(self, done: Condition) -> None:
        if not self._reading:
            read_slowly_until([self], done)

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
        """End the connection with a reset, which leaves no socket in TIME_WAIT."""
        with suppress(OSError):
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._end()

    def receive(self) -> int:
        if self.ended:
            return 0
        try:
            chunk = self._socket.recv(_READ_SIZE)
        except BlockingIOError:
            return 0
        except OSError:
            chunk = b""
        if not chunk:
            self.recorder.add(Ended(self.name, "by the other side"))
            # The port's graceful close may be waiting for this side to close too.
            self._end()
            return 0
        self.loop.note_progress(len(chunk))
        self.feed(chunk)
        # With Nagle's algorithm on, the port's values wait until its count is acknowledged.
        if len(chunk) == HEADER_BYTES and sys.platform == "linux":
            with suppress(OSError):
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        self._update_watch()
        return len(chunk)

    def _set_reading(self, reading: bool) -> None:
        if reading != self._reading:
            self.recorder.add(Stalled(self.name, is_stalled=not reading))
        self._reading = reading
        self._update_watch()

    def _await_reading(self, done: Condition) -> None:
        if not self.loop.wait(done):
            seen = f"nothing was read for {self.loop.last_wait}"
            expected = f"the bytes of {self.name} to be read"
            fail(Check.READING, "hang", expected, seen, stream=self.stream())

    def _is_read(self) -> bool:
        return self.ended or not (self._outbox or sock_diag.unread_bytes(self._socket))

    def _send(self) -> None:
        try:
            sent = self._socket.send(self._outbox[0])
        except BlockingIOError:
            sent = 0
        except OSError:
            # A port may hang up after an error. If it hung up wrongly, its reply will show that.
            self._outbox.clear()
            sent = 0
        if sent:
            self.loop.note_progress(sent)
            if rest := self._outbox.popleft()[sent:]:
                self._outbox.appendleft(rest)
        self._update_watch()
        if self._when_written and not self._outbox:
            self._when_written()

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
            close_now(self._socket)


def read_slowly_until(readers: Sequence[ScriptedPeer], done: Condition) -> None:
    """Let peers that have stopped reading read a little at a time, only until `done` holds."""
    loop = readers[0].loop

    def sip() -> int:
        return sum(reader.receive() for reader in readers for _ in range(_READS_PER_SIP))

    while not loop.await_idle(until=done):
        if not (sip() or loop.await_idle(_SETTLE_SECONDS, lambda: done() or sip())):
            # No bytes come and the port is idle, so slow reading cannot help. Read normally again.
            for reader in readers:
                reader.resume_reading()
            return
