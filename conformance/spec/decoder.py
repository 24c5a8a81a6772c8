"""One direction of a connection, from bytes to announcements and frames."""

from dataclasses import dataclass

from conformance.spec.arrays import Bits
from conformance.spec.oracle import payload_values

HEADER_BYTES = 4


@dataclass(frozen=True)
class Message:
    raw: bytes

    @property
    def header(self) -> int:
        """An announcement's rank, or a frame's count."""
        return int.from_bytes(self.raw[:HEADER_BYTES], "little")


class Announcement(Message):
    pass


class Frame(Message):
    @property
    def values(self) -> Bits:
        return payload_values(memoryview(self.raw)[HEADER_BYTES:])


class Decoder:
    """It judges nothing, and never allocates from a count."""

    def __init__(self, *, from_worker: bool) -> None:
        # The bytes of the messages that have not been taken.
        self.pending = bytearray()
        self._awaits_rank = from_worker

    def feed(self, data: bytes) -> None:
        self.pending += data

    @property
    def header(self) -> int | None:
        """The next message's rank or count, once all four of its bytes are in."""
        start = self.pending[:HEADER_BYTES]
        return int.from_bytes(start, "little") if len(start) == HEADER_BYTES else None

    def peek(self) -> Announcement | Frame | None:
        """The next message, if it is complete."""
        size = HEADER_BYTES if self._awaits_rank else HEADER_BYTES + 4 * (self.header or 0)
        if len(self.pending) < size:
            return None
        with memoryview(self.pending) as view:
            return (Announcement if self._awaits_rank else Frame)(bytes(view[:size]))

    def advance(self, message: Message) -> None:
        """Move past the message that `peek` gave."""
        del self.pending[: len(message.raw)]
        self._awaits_rank = False
