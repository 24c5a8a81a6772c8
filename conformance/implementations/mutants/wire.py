"""Faults in the bytes of a frame, and in reading and writing the stream."""

import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from conformance.implementations.mutants.plain import Plain, PortError, Socket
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


@fault("frame.count-little-endian", "in 8 bytes")
class WideCount(Plain):
    def encode_count(self, count: int) -> bytes:
        return count.to_bytes(8, "little")

    def read_count(self, connection: Socket) -> int:
        return int.from_bytes(self.read(connection, 8), "little")


@fault("frame.count-little-endian", "cut to 16 bits")
class ShortCount(Plain):
    def encode_count(self, count: int) -> bytes:
        return super().encode_count(count & 0xFFFF)


@fault("frame.values-little-endian", "the values are big-endian")
class BigEndianValues(Plain):
    def encode_values(self, values: Floats) -> bytes:
        return values.astype(">f4").tobytes()

    def read_values(self, connection: Socket, count: int) -> Floats:
        return super().read_values(connection, count).byteswap()


@fault("frame.values-little-endian", "as float64")
class DoubleValues(Plain):
    def encode_values(self, values: Floats) -> bytes:
        return values.astype("<f8").tobytes()

    def read_values(self, connection: Socket, count: int) -> Floats:
        return np.frombuffer(self.read(connection, 8 * count), "<f8").astype(np.float32)


@fault("frame.values-little-endian", "lose precision")
class Bfloat16Values(Plain):
    def encode_values(self, values: Floats) -> bytes:
        return (values.view(np.uint32) & np.uint32(0xFFFF0000)).astype("<u4").tobytes()


@fault("frame.empty", "an empty array")
class SkipsEmptySend(Plain):
    def send(self, index: int, values: Floats) -> None:
        if len(values):
            super().send(index, values)


@fault("frame.empty", "an empty array", "an empty all-reduce")
class ZeroReadIsEnd(Plain):
    def read(self, connection: Socket, size: int) -> bytes:
        if not size:
            raise PortError("the connection is closed")
        return super().read(connection, size)


@fault("frame.bits-preserved", "NaNs lose")
class CanonicalNans(Plain):
    def encode_values(self, values: Floats) -> bytes:
        return super().encode_values(np.where(np.isnan(values), np.float32("nan"), values))


@fault("frame.bits-preserved", "sign of zero")
class ReceivesPositiveZero(Plain):
    def recv(self, index: int) -> Floats:
        values = super().recv(index)
        values[values == 0] = 0
        return values


@fault("frame.any-length", "only part of a frame")
class DropsExactLastChunk(Plain):
    def write(self, connection: Socket, data: bytes) -> None:
        super().write(connection, data if len(data) % 65536 else data[:-65536])


@fault("frame.any-length", "extra elements")
class ReturnsWholeScratch(Plain):
    longest = 0

    def recv(self, index: int) -> Floats:
        values = super().recv(index)
        self.longest = max(self.longest, len(values))
        return np.pad(values, (0, self.longest - len(values)))


@fault("frame.no-extra-bytes", "written at close")
class SaysGoodbye(Plain):
    def close(self) -> None:
        for connection in self.peers:
            with suppress(OSError):
                connection.send(bytes(4))
        super().close()

    def after_failure(self) -> None:
        super().close()


@fault("frame.no-extra-bytes", "after a frame")
class EndsFramesWithNewline(Plain):
    def encode_values(self, values: Floats) -> bytes:
        return super().encode_values(values) + b"\n"


@fault("stream.split", "short read")
class ShortReadOfCount(Plain):
    def read_count(self, connection: Socket) -> int:
        return int.from_bytes(self.read_some(connection, 4) or self.read(connection, 4), "little")


@fault("stream.split", "short read")
class ShortReadOfRank(Plain):
    def read_rank(self, connection: Socket) -> int | None:
        data = self.read_some(connection, 4)
        return self.decode_rank(data) if len(data) == 4 else None


@fault("stream.split", "short read")
class DropsPartialFloat(Plain):
    def read_values(self, connection: Socket, count: int) -> Floats:
        data = b""
        while len(data) < 4 * count:
            piece = self.read_some(connection, 4 * count - len(data)) or self.read(connection, 1)
            data += piece[: len(piece) // 4 * 4]
        return np.frombuffer(data, "<f4").astype(np.float32)


@fault("stream.split", "short timeout")
class OneSecondTimeout(Plain):
    def time_left(self) -> float | None:
        return super().time_left() or 1.0


@fault("stream.coalesced", "are lost")
class ReadsAheadOfRank(Plain):
    def read_rank(self, connection: Socket) -> int | None:
        rank = super().read_rank(connection)
        with suppress(OSError):
            connection.setblocking(False)
            connection.recv(4096)
        return rank


@fault("stream.coalesced", "are lost")
class ReadsAheadOfFrame(Plain):
    def recv(self, index: int) -> Floats:
        values = super().recv(index)
        with suppress(OSError):
            self.peers[index].setblocking(False)
            self.peers[index].recv(4096)
        return values


@fault("stream.queued-before-close", "close discards")
class AbortiveClose(Plain):
    def tuned(self, connection: Socket) -> Socket:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        return super().tuned(connection)


@fault("stream.slow-reader", "partial write")
class PartialWrite(Plain):
    def write(self, connection: Socket, data: bytes) -> None:
        connection.settimeout(60)
        connection.send(data)


@fault("stream.slow-reader", "full send buffer", "partial write")
class FullBufferIsAnError(Plain):
    def write(self, connection: Socket, data: bytes) -> None:
        connection.setblocking(False)
        connection.sendall(data)


@fault("stream.slow-reader", "still needs its array")
class SendsInTheBackground(Plain):
    writer: ThreadPoolExecutor | None = None

    def send(self, index: int, values: Floats) -> None:
        self.writer = self.writer or ThreadPoolExecutor(1)
        if len(values) < 2**20:
            self.writer.submit(super().send, index, values).result()
            return
        self.writer.submit(self.peer(index).sendall, self.encode_count(len(values)))
        self.writer.submit(self.peer(index).sendall, values.data)


@fault("stream.write-before-read", "blocks on a write")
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


@fault("range.frame-size")
class FrameLimitTooLow(Plain):
    def read_values(self, connection: Socket, count: int) -> Floats:
        if 4 * count >= 2**24:
            raise PortError("the frame is too large")
        return super().read_values(connection, count)
