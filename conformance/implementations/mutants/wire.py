"""Faults in the bytes of a frame, and in reading and writing the stream."""

import select
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from conformance.implementations.mutants.plain import Plain, PortError, Socket, read_now
from conformance.implementations.mutants.registry import fault
from conformance.implementations.serving import Floats


@fault("frame.count-little-endian", "the count is big-endian")
class BigEndianCount(Plain):
    def encode_count(self, count: int) -> bytes:
        return count.to_bytes(4, "big")

    def read_count(self, connection: Socket) -> int:
        return int.from_bytes(self.read(connection, 4), "big")


@fault("frame.count-little-endian", "the count is big-endian")
class ReadsBigEndianCount(Plain):
    def read_count(self, connection: Socket) -> int:
        return int.from_bytes(self.read(connection, 4), "big")


@fault("frame.count-little-endian", "the count is in bytes")
class CountInBytes(Plain):
    def encode_count(self, count: int) -> bytes:
        return super().encode_count(4 * count)

    def read_count(self, connection: Socket) -> int:
        return super().read_count(connection) // 4


@fault("frame.count-little-endian", "the count is written in 8 bytes")
class WideCount(Plain):
    def encode_count(self, count: int) -> bytes:
        return count.to_bytes(8, "little")

    def read_count(self, connection: Socket) -> int:
        return int.from_bytes(self.read(connection, 8), "little")


@fault(
    "frame.count-little-endian",
    "the count is cut to 16 bits",
    trigger="passes with 65,535 elements and fails with 65,536",
)
class ShortCount(Plain):
    def encode_count(self, count: int) -> bytes:
        return super().encode_count(count & 0xFFFF)


@fault("frame.values-little-endian", "the values are big-endian")
class BigEndianValues(Plain):
    def encode_values(self, values: Floats) -> bytes:
        return values.astype(">f4").tobytes()

    def read_values(self, connection: Socket, count: int) -> Floats:
        return super().read_values(connection, count).byteswap()


@fault("frame.values-little-endian", "the values are written as float64")
class DoubleValues(Plain):
    def encode_values(self, values: Floats) -> bytes:
        return values.astype("<f8").tobytes()

    def read_values(self, connection: Socket, count: int) -> Floats:
        return np.frombuffer(self.read(connection, 8 * count), "<f8").astype(np.float32)


@fault("frame.values-little-endian", "the values lose precision")
class Bfloat16Values(Plain):
    def encode_values(self, values: Floats) -> bytes:
        return (values.view(np.uint32) & np.uint32(0xFFFF0000)).astype("<u4").tobytes()


@fault("frame.empty", "an empty array is not treated as a frame")
class SkipsEmptySend(Plain):
    def send(self, index: int, values: Floats) -> None:
        if len(values):
            super().send(index, values)


@fault("frame.empty", "an empty array is an error")
class ZeroReadIsEnd(Plain):
    """Mistakes the zero-byte read of an empty frame's values for the end of the stream."""

    def read(self, connection: Socket, size: int) -> bytes:
        if not size:
            raise PortError("the connection is closed")
        return super().read(connection, size)


@fault("frame.bits-preserved", "NaNs lose their sign or payload")
class CanonicalNans(Plain):
    def encode_values(self, values: Floats) -> bytes:
        return super().encode_values(np.where(np.isnan(values), np.float32("nan"), values))


@fault("frame.bits-preserved", "the sign of zero is lost")
class ReceivesPositiveZero(Plain):
    def recv(self, index: int) -> Floats:
        values = super().recv(index)
        values[values == 0] = 0
        return values


@fault(
    "frame.any-length",
    "a frame, or the end of it, is never written",
    trigger="passes with 16,382 elements and fails with 16,383, and passes again with 16,384",
)
class DropsExactLastChunk(Plain):
    def write(self, connection: Socket, data: bytes) -> None:
        super().write(connection, data if len(data) % 65536 else data[:-65536])


@fault(
    "frame.any-length",
    "the array has extra elements after the frame's",
    trigger="only when `recv` of 40 elements follows `recv` of 5,000 elements",
)
class ReturnsWholeScratch(Plain):
    longest = 0

    def recv(self, index: int) -> Floats:
        values = super().recv(index)
        self.longest = max(self.longest, len(values))
        return np.pad(values, (0, self.longest - len(values)))


@fault("frame.no-extra-bytes", "bytes are written at close")
class SaysGoodbye(Plain):
    def close(self) -> None:
        for connection in self.peers:
            with suppress(OSError):
                connection.send(bytes(4))
        super().close()

    def after_failure(self) -> None:
        super().close()


@fault("frame.no-extra-bytes", "other bytes are written after a frame")
class EndsFramesWithNewline(Plain):
    def encode_values(self, values: Floats) -> bytes:
        return super().encode_values(values) + b"\n"


@fault(
    "stream.split", "a short read is taken as complete", trigger="only when the count is cut in two"
)
class ShortReadOfCount(Plain):
    def read_count(self, connection: Socket) -> int:
        return int.from_bytes(self.read_some(connection, 4) or self.read(connection, 4), "little")


@fault(
    "stream.split",
    "a rank that arrives in pieces is not read correctly",
    trigger="only when the rank is cut in two",
)
class ShortReadOfRank(Plain):
    def read_rank(self, connection: Socket) -> int | None:
        data = self.read_some(connection, 4)
        return self.decode_rank(data) if len(data) == 4 else None


@fault(
    "stream.split",
    "a frame that arrives in pieces is not read correctly",
    trigger="only when a value is cut in two",
)
class DropsPartialFloat(Plain):
    def read_values(self, connection: Socket, count: int) -> Floats:
        data = b""
        while len(data) < 4 * count:
            piece = self.read_some(connection, 4 * count - len(data)) or self.read(connection, 1)
            data += piece[: len(piece) // 4 * 4]
        return np.frombuffer(data, "<f4").astype(np.float32)


@fault("stream.split", "a short timeout is built in")
class OneSecondTimeout(Plain):
    def time_left(self) -> float | None:
        return super().time_left() or 1.0


@fault("stream.coalesced", "bytes that are read beyond the end of the rank are lost")
class ReadsAheadOfRank(Plain):
    def read_rank(self, connection: Socket) -> int | None:
        rank = super().read_rank(connection)
        read_now(connection, 4096)
        return rank


@fault("stream.coalesced", "bytes that are read beyond the end of the frame are lost")
class ReadsAheadOfFrame(Plain):
    def recv(self, index: int) -> Floats:
        values = super().recv(index)
        read_now(self.peers[index], 4096)
        return values


@fault("stream.queued-before-close", "close discards bytes that were sent but not delivered")
class AbortiveClose(Plain):
    def tuned(self, connection: Socket) -> Socket:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        return super().tuned(connection)


@fault("stream.slow-reader", "a partial write is not continued from where it stopped")
class PartialWrite(Plain):
    def write(self, connection: Socket, data: bytes) -> None:
        connection.settimeout(60)
        connection.send(data)


@fault("stream.slow-reader", "a full send buffer is treated as an error")
class FullBufferIsAnError(Plain):
    def write(self, connection: Socket, data: bytes) -> None:
        connection.setblocking(False)
        connection.sendall(data)


@fault("stream.slow-reader", "send returns while it still needs its array")
class SendsInTheBackground(Plain):
    writer: ThreadPoolExecutor | None = None

    def send(self, index: int, values: Floats) -> None:
        self.writer = self.writer or ThreadPoolExecutor(1)
        if len(values) < 2**20:
            self.writer.submit(super().send, index, values).result()
            return
        self.writer.submit(self.peer(index).sendall, self.encode_count(len(values)))
        self.writer.submit(self.peer(index).sendall, values.data)


@fault(
    "stream.write-before-read", "the coordinator blocks on a write while a worker is still writing"
)
class BlockingPipeline(Plain):
    def reduce(self, data: Floats) -> Floats:
        if len(self.peers) != 1 or len(data) < 2**21:
            return super().reduce(data)
        worker, total = self.peers[0], data.copy()
        self.check_length(worker, len(data), self.read_count(worker))
        self.write(worker, self.encode_count(len(data)))
        for chunk in np.array_split(total, 512):
            chunk += self.read_values(worker, len(chunk))
            self.write(worker, self.encode_values(chunk))
        return total


@fault("range.frame-size", trigger="passes with 4,194,303 elements and fails with 4,194,304")
class FrameLimitTooLow(Plain):
    def read_values(self, connection: Socket, count: int) -> Floats:
        if 4 * count >= 2**24:
            raise PortError("the frame is too large")
        return super().read_values(connection, count)


@fault(
    "frame.count-little-endian",
    "a byte of the count is read as signed",
    trigger="passes with 127 elements and fails with 128",
)
class SignExtendsCountByte(Plain):
    def read_count(self, connection: Socket) -> int:
        low, rest = struct.unpack("<b3s", self.read(connection, 4))
        return max(0, int.from_bytes(b"\0" + rest, "little") + low)


@fault("frame.any-length", "an array of zeros is not sent or read like any other")
class SkipsZeros(Plain):
    def send(self, index: int, values: Floats) -> None:
        if not len(values) or values.view(np.uint32).any():
            super().send(index, values)


@fault("frame.any-length", "an array that equals the one before it is not sent again")
class SkipsRepeatedFrame(Plain):
    last = b""

    def send(self, index: int, values: Floats) -> None:
        previous, self.last = self.last, values.tobytes()
        if not previous or previous != self.last:
            super().send(index, values)


@fault("frame.any-length", "written bytes stay in a buffer that is not flushed")
class FlushesOnlyAtClose(Plain):
    """Holds back a write of exactly 64 bytes until the transport is closed."""

    held = b""

    def write(self, connection: Socket, data: bytes) -> None:
        if len(data) == 64:
            self.held = data
        else:
            super().write(connection, data)

    def close(self) -> None:
        if self.held:
            super().write(self.peers[0], self.held)
        super().close()


@fault("frame.no-extra-bytes", "a frame is written twice")
class SendsTwice(Plain):
    def send(self, index: int, values: Floats) -> None:
        self.write(self.peer(index), 2 * self.encode_frame(values))


@fault("frame.no-extra-bytes", "bytes are written to a peer after an error")
class SendsAbortMarker(Plain):
    def after_failure(self) -> None:
        for connection in self.peers:
            with suppress(OSError):
                connection.send(b"\xff" * 4)
        super().after_failure()


@fault("stream.coalesced", "the start of a frame is lost if it comes with the frame before it")
class DropsPartialCount(Plain):
    def recv(self, index: int) -> Floats:
        values = super().recv(index)
        if 0 < len(read_now(self.peers[index], 4, socket.MSG_PEEK)) < 4:
            read_now(self.peers[index], 3)
        return values


@fault("stream.queued-before-close", "a peer's close discards the frames that it had sent")
class HangUpBeforeData(Plain):
    def recv(self, index: int) -> Floats:
        poller = select.poll()
        poller.register(self.peer(index), getattr(select, "POLLRDHUP", select.POLLHUP))
        if poller.poll(0):
            raise PortError("the peer is gone")
        return super().recv(index)


@fault("stream.slow-reader", "likely: send returns while it still needs its buffer")
class SharesOneSendBuffer(SendsInTheBackground):
    buffer: Floats | None = None

    def send(self, index: int, values: Floats) -> None:
        if self.buffer is None or len(self.buffer) != len(values):
            self.buffer = np.empty_like(values)
        self.buffer[:] = values
        super().send(index, self.buffer)
