"""Faults that need a pattern in the data, or two circumstances at once."""

import select
import socket

import numpy as np

from conformance.implementations.mutants.background import QueuesWrites
from conformance.implementations.mutants.plain import Plain, Socket, read_now
from conformance.implementations.mutants.registry import fault
from conformance.implementations.serving import Floats


@fault("sum.signed-zero", "the sign of zero is lost")
class SkipsBlocksOfZeros(Plain):
    def add(self, total: Floats, values: Floats) -> Floats:
        summed = total + values
        for start in range(0, len(values) - 1023, 1024):
            block = slice(start, start + 1024)
            if not values[block].view(np.uint32).any():
                summed[block] = total[block]
        return summed


@fault("frame.any-length", "the last elements are left over from an earlier call")
class CachesBySample(Plain):
    """Sends the previous values again if a long array matches them at every 64th element."""

    cached = b"", b""

    def encode_values(self, values: Floats) -> bytes:
        key = values[::64].tobytes() + self.encode_count(len(values))
        if len(values) < 1024 or key != self.cached[0]:
            self.cached = key, super().encode_values(values)
        return self.cached[1]


@fault("frame.any-length")
class CountsRunsInAByte(Plain):
    """Replaces the last value of each run of exactly 256 equal values with 1.0."""

    def encode_values(self, values: Floats) -> bytes:
        words = values.view(np.uint32).copy()
        edges = np.flatnonzero(np.diff(words, prepend=~words[:1], append=~words[-1:]))
        words[edges[1:][np.diff(edges) == 256] - 1] = 0x3F800000
        return words.astype("<u4").tobytes()


@fault("frame.any-length", "a frame, or the end of it, is never written")
class LosesAFullLastSegment(Plain):
    """Drops the last 1,448 bytes of a write that fills a whole number of Ethernet segments."""

    def write(self, connection: Socket, data: bytes) -> None:
        super().write(connection, data if len(data) % 1448 else data[:-1448])


@fault(
    "sum.rank-order",
    "not summed in float32 in rank order",
    "passes with 34 workers and fails with 35",
)
class SumsInGroups(Plain):
    def add_up(self, inputs: list[Floats]) -> Floats:
        groups = [
            Plain.add_up(self, inputs[start : start + 34]) for start in range(0, len(inputs), 34)
        ]
        return super().add_up(groups)


@fault(
    "stream.combined",
    trigger="only in `allreduce` of 17,001 elements, in one write with a frame (small-after)",
)
class SpoilsWhatFollowsALargeShare(Plain):
    """Reverses a peer's frames once a frame of two values has arrived right behind a long share."""

    spoilt: Socket | None = None

    def read_share(self, connection: Socket, length: int) -> Floats:
        values = super().read_share(connection, length)
        if length > 2**14 and len(read_now(connection, 16, socket.MSG_PEEK)) == 12:
            self.spoilt = connection
        return values

    def recv(self, index: int) -> Floats:
        values = super().recv(index)
        return values[::-1] if self.peer(index) is self.spoilt else values


@fault("stream.combined", trigger="only in `allreduce` of 540,001 elements, with a slow reader")
class SendOverwritesTheBroadcast(QueuesWrites):
    """Reuses the buffer of the last sum in `send`, while that sum may still be queued."""

    broadcast_buffer = bytearray()

    def broadcast(self, total: Floats) -> None:
        self.broadcast_buffer = bytearray(self.encode_frame(total))
        for connection in self.peers:
            self.enqueue(connection, self.broadcast_buffer)
        # Flush a short sum, so that the fault needs a blocked write and never depends on a race.
        if len(total) < 2**19:
            self.flush()

    def send(self, index: int, values: Floats) -> None:
        staged = self.encode_frame(values)[: len(self.broadcast_buffer)]
        self.broadcast_buffer[: len(staged)] = staged
        super().send(index, values)


@fault("stream.combined")
class BadIndexDropsHalfACount(Plain):
    """On a bad peer index, discards any count of which only a part has arrived."""

    def peer(self, index: int) -> Socket:
        if index >= len(self.peers):
            for connection in self.peers:
                if 0 < len(read_now(connection, 4, socket.MSG_PEEK)) < 4:
                    read_now(connection, 3)
        return super().peer(index)


@fault("mismatch.is-an-error", "a frame of another length than the buffer's is not refused")
class TrustsAFrameThatCameEarly(Plain):
    """Skips the length check for a peer that already had more bytes waiting after a `recv`."""

    early: Socket | None = None

    def recv(self, index: int) -> Floats:
        values = super().recv(index)
        if select.select([self.peer(index)], [], [], 0)[0]:
            self.early = self.peer(index)
        return values

    def read_share(self, connection: Socket, length: int) -> Floats:
        if connection is self.early:
            return np.resize(self.read_frame(connection), length)
        return super().read_share(connection, length)
