"""A scripted peer: a raw socket that plays the other side, well or badly."""

import socket
import struct
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress

from conformance.diagnosis.values import diagnose_values
from conformance.diagnosis.wire import diagnose_announcement, diagnose_frame
from conformance.harness.rank import Call, Explain
from conformance.harness.transcript import Transcript
from conformance.model.violation import Violation, WrongValues
from conformance.spec.arrays import Bits, differences, show, show_element
from conformance.spec.oracle import frame, payload_values, u32
from conformance.system import sock_diag
from conformance.system.loop import Loop

_INBOX_LIMIT = 2**26
_READ_SIZE = 2**18
_TRANSCRIBED_BYTES = 24
# How long a reader gets to take our bytes. Running out only makes a case gentler.
_SETTLE_SECONDS = 0.1
_BLIND_SETTLE_SECONDS = 0.003
_EVIDENCE_SECONDS = 0.03
_FILLING_BYTES = 2**14
_STALL_SECONDS = 0.08


class ScriptedPeer:
    """Writes are queued and reads are eager, so that no peer ever blocks another."""

    def __init__(
        self, name: str, connection: socket.socket, loop: Loop, transcript: Transcript
    ) -> None:
        self.name = name
        self.inbox = bytearray()
        self.ended = False
        self._socket = connection
        self._loop = loop
        self._transcript = transcript
        self._outbox: deque[memoryview] = deque()
        self._reading = True
        self._was_ignored = False
        connection.setblocking(False)
        # macOS refuses this on a connection that is already reset.
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._update_watch()

    def write(self, data: bytes, meaning: str = "", part: str = "frame") -> None:
        self._transcript.scripted.add(part)
        if data and not self.ended:
            self._transcript.add_bytes(f"{self.name} writes", data, meaning)
            self._loop.allow_for(len(data) // 4)
            self._outbox.append(memoryview(data))
            self._send()

    def announce(self, rank: int) -> None:
        self.write(u32(rank), f"rank {rank}", part="rank")

    def send_frame(self, values: Bits) -> None:
        self.write(frame(values), f"count {len(values)}, {show(values)}")

    def write_in_pieces(self, data: bytes, cuts: Iterable[int], part: str = "frame") -> None:
        """Let the other side read each piece before the next is written."""
        start = 0
        for end in [*cuts, len(data)]:
            if start:
                self.settle()
            self.write(data[start:end], f"bytes {start} to {end - 1} of {len(data)}", part)
            start = end

    def flush(self) -> None:
        if not self._loop.wait(lambda: not self._outbox):
            seen = f"nothing was read for {self._loop.last_wait}"
            raise Violation("hang", f"the bytes of {self.name} to be read", seen)

    def settle(self, seconds: float = _SETTLE_SECONDS) -> None:
        """Give the other side the chance to read what was written. It need not take it."""
        if self.ended:
            return
        if self._was_ignored or sock_diag.unread_bytes(self._socket) is None:
            self._loop.pause(min(seconds, _BLIND_SETTLE_SECONDS))
        else:
            self._loop.poll(seconds, self._is_all_read)
        self._was_ignored = not self._is_all_read()

    def stop_reading(self) -> None:
        self._reading = False
        self._update_watch()

    def stall(self, call: Call) -> None:
        """Having stopped reading, wait until the call has had time to fill every buffer."""

        def is_filling() -> bool:
            with suppress(BlockingIOError):
                return len(self._socket.recv(_FILLING_BYTES, socket.MSG_PEEK)) == _FILLING_BYTES
            return False

        with suppress(OSError):
            self._loop.wait(lambda: call.reply or self._reading or is_filling())
        self._loop.pause(_STALL_SECONDS, until=lambda: call.reply)

    def shrink_send_buffer(self) -> None:
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _READ_SIZE)

    def resume_reading(self) -> None:
        self._reading = True
        self._update_watch()

    def half_close(self) -> None:
        self.flush()
        self._transcript.add(self.name, "closes its writing side")
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.flush()
        self._transcript.add(self.name, "closes")
        self._end()

    def reset(self) -> None:
        self.flush()
        self._transcript.add(self.name, "resets the connection")
        self.abort()

    def abort(self) -> None:
        """End the connection with a reset, which leaves no port in TIME_WAIT."""
        with suppress(OSError):
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._end()

    def expect_announcement(self, rank: int) -> None:
        def diagnose() -> str | None:
            return diagnose_announcement(rank, bytes(self.inbox))

        self._expect_start(u32(rank), f"rank {rank}", 4, None, diagnose)
        self._take(4, f"rank {rank}")
        self.expect_silence(diagnosis="the rank is followed by other bytes")

    def expect_frame(
        self,
        values: Bits,
        *,
        during: Call | None = None,
        any_nan: bool = False,
        explain: Explain | None = None,
    ) -> None:
        """Expect this frame next. If the call `during` ends first, it must have succeeded."""
        size = 4 + 4 * len(values)

        def diagnose() -> str | None:
            finished = during is not None and during.reply is not None
            return diagnose_frame(values, bytes(self.inbox), reported_sent=finished)

        self._expect_start(u32(len(values)), f"count {len(values)}", size, during, diagnose)
        seen = payload_values(self.inbox[4:size])
        wrong = differences(values, seen, any_nan=any_nan)
        if wrong.size:
            index = int(wrong[0])
            self._gather_evidence()
            self._mark(frame(values), 4 + 4 * index, f"element {index}")
            raise WrongValues(
                f"{show_element(values, index)} as element {index} of the frame to {self.name}",
                f"it is {show_element(seen, index)}; {wrong.size} of {len(seen)} differ",
                diagnose() or (explain(seen) if explain else diagnose_values(values, seen)),
            )
        self._take(size, f"count {len(values)}, {show(seen)}")

    def expect_silence(self, diagnosis: str | None = None) -> None:
        """Nothing unaccounted for has arrived so far."""
        self._receive()
        if self.inbox:
            extra = bytes(self.inbox)
            self._transcript.add_wrong_bytes(f"{self.name} reads", extra, 0, "nothing was due")
            seen = f"{len(extra)} arrived: {extra[:16].hex(' ', -4)}"
            raise Violation("wrong", f"no more bytes for {self.name}", seen, diagnosis)

    def expect_end(self) -> None:
        if not self._loop.wait(lambda: self.ended):
            seen = f"it is still open after {self._loop.last_wait}"
            raise Violation("hang", f"the connection to {self.name} to be closed", seen)

    def unclaimed(self) -> bytes:
        """Take whatever has arrived, for a case to judge."""
        self._receive()
        if received := bytes(self.inbox):
            self._take(len(received), "")
        return received

    def _expect_start(
        self,
        start: bytes,
        meaning: str,
        size: int,
        during: Call | None,
        diagnose: Callable[[], str | None],
    ) -> None:
        """Wait for `size` bytes that begin with `start`."""

        def starts_right() -> bool:
            return start.startswith(self.inbox[: len(start)])

        def decided() -> bool:
            refused = during is not None and during.reply and during.reply.status != "ok"
            return bool(len(self.inbox) >= size or not starts_right() or self.ended or refused)

        in_time = self._loop.wait(decided)
        if not starts_right():
            self._gather_evidence()
            self._mark(start, 0, meaning)
            seen = f"it got {bytes(self.inbox[:4]).hex()}"
            raise Violation("wrong", f"{start.hex()} ({meaning}) at {self.name}", seen, diagnose())
        if len(self.inbox) >= size:
            return
        if during is not None and in_time:
            during.expect_ok()
        if self.inbox:
            self._transcript.add_bytes(
                f"{self.name} reads", bytes(self.inbox[:_TRANSCRIBED_BYTES]), "and no more"
            )
        then = "the connection ended" if in_time else f"nothing for {self._loop.last_wait}"
        raise Violation(
            "wrong" if in_time else "hang",
            f"{size} bytes ({meaning}) at {self.name}",
            f"it got {len(self.inbox)}, then {then}",
            diagnose(),
        )

    def _gather_evidence(self) -> None:
        """What follows the first wrong byte tells one mistake from another."""
        self._loop.pause(_EVIDENCE_SECONDS, until=lambda: self.ended)

    def _mark(self, expected: bytes, start: int, meaning: str) -> None:
        offset = next(i for i in range(start, start + 4) if self.inbox[i] != expected[i])
        remark = f"byte {offset} should be {expected[offset]:02x} ({meaning})"
        self._transcript.add_wrong_bytes(f"{self.name} reads", bytes(self.inbox), offset, remark)

    def _take(self, size: int, meaning: str) -> None:
        start = bytes(self.inbox[: min(size, _TRANSCRIBED_BYTES)])
        self._transcript.add_bytes(f"{self.name} reads", start, meaning)
        del self.inbox[:size]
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
            self._loop.note_progress()
            if rest := self._outbox.popleft()[sent:]:
                self._outbox.appendleft(rest)
        self._update_watch()

    def _receive(self) -> None:
        if self.ended:
            return
        try:
            chunk = self._socket.recv(_READ_SIZE)
        except BlockingIOError:
            return
        except OSError:
            chunk = b""
        if not chunk:
            self._transcript.add(self.name, "sees the connection end")
            # A graceful close may be waiting for ours.
            self._end()
            return
        self._loop.note_progress()
        self.inbox += chunk
        if len(self.inbox) >= _INBOX_LIMIT:
            self._update_watch()

    def _update_watch(self) -> None:
        if not self.ended:
            has_room = self._reading and len(self.inbox) < _INBOX_LIMIT
            self._loop.watch(
                self._socket.fileno(),
                read=self._receive if has_room else None,
                write=self._send if self._outbox else None,
            )

    def _end(self) -> None:
        if not self.ended:
            self.ended = True
            self._outbox.clear()
            self._loop.watch(self._socket.fileno())
            self._socket.close()
