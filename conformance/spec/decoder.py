"""Splits the bytes of one direction of a connection into announcements and frames."""

import zlib
from dataclasses import dataclass

from conformance.spec.arrays import Bits
from conformance.spec.oracle import payload_values

HEADER_BYTES = 4
SKIMMED_BYTES = HEADER_BYTES + 4 * 32
# An outline is a message's header, its first bytes, and a checksum of all its bytes.
Outline = tuple[int, bytes, int]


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
    """Splits a stream into messages. It validates nothing, and a huge count allocates nothing."""

    def __init__(self, *, from_worker: bool) -> None:
        # These are the bytes that have been fed and that `advance` has not consumed.
        self.pending = bytearray()
        self._awaits_rank = from_worker

    def feed(self, data: bytes) -> None:
        self.pending += data

    @property
    def header(self) -> int | None:
        """The next message's rank or count, or None until its four bytes have arrived."""
        start = self.pending[:HEADER_BYTES]
        return int.from_bytes(start, "little") if len(start) == HEADER_BYTES else None

    def size_of(self, header: int) -> int:
        """Return the size in bytes of the next message, given its header."""
        return HEADER_BYTES if self._awaits_rank else HEADER_BYTES + 4 * header

    def peek(self) -> Announcement | Frame | None:
        """Return the next message without consuming it, or None if it is incomplete."""
        size = self.size_of(self.header or 0)
        if len(self.pending) < size:
            return None
        with memoryview(self.pending) as view:
            return (Announcement if self._awaits_rank else Frame)(bytes(view[:size]))

    def advance(self, message: Message) -> None:
        """Consume the message that `peek` returned."""
        del self.pending[: len(message.raw)]
        self._awaits_rank = False


class Skimmer(Decoder):
    """A decoder of bounded memory: `pending` holds only the start of the unfinished message."""

    def __init__(self, *, from_worker: bool) -> None:
        super().__init__(from_worker=from_worker)
        # These are the size so far and the running checksum of the unfinished message.
        self.arrived = 0
        self._checksum = 0

    def skim(self, data: bytes) -> list[Outline]:
        """Return outlines of the messages that `data` completes. Use this in place of `feed`."""
        if not self.arrived:
            header = int.from_bytes(data[:HEADER_BYTES], "little")
            # Most small frames come alone and whole.
            if len(data) == self.size_of(header):
                self._awaits_rank = False
                return [(header, data[:SKIMMED_BYTES], zlib.crc32(data))]
        outlines = []
        offset = 0
        while offset < len(data):
            if self.arrived < SKIMMED_BYTES:
                self.pending += data[offset : offset + SKIMMED_BYTES - self.arrived]
            header = int.from_bytes(self.pending[:HEADER_BYTES], "little")
            size = self.size_of(header)
            piece = data[offset : offset + size - self.arrived]
            self._checksum = zlib.crc32(piece, self._checksum)
            self.arrived += len(piece)
            offset += len(piece)
            if self.arrived == size:
                outlines.append((header, bytes(self.pending[:size]), self._checksum))
                self.pending.clear()
                self.arrived = self._checksum = 0
                self._awaits_rank = False
        return outlines
