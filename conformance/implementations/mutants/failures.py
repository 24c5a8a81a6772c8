"""Faults that show only when something else has gone wrong."""

import signal
import socket
from contextlib import suppress

import numpy as np

from conformance.implementations.mutants.plain import Plain, PortError, Socket
from conformance.implementations.mutants.registry import fault
from conformance.implementations.serving import Floats


@fault("failure.buffer-unchanged", "a failed all-reduce changes the caller's buffer")
class AddsInPlace(Plain):
    def reduce(self, data: Floats) -> Floats:
        for connection in self.peers:
            data += self.read_share(connection, len(data))
        self.broadcast(data)
        return data


@fault("failure.buffer-unchanged", "a failed all-reduce changes the caller's buffer")
class StoresBeforeBroadcast(Plain):
    def reduce(self, data: Floats) -> Floats:
        data[:] = self.add_up([data, *self.in_order(self.collect(len(data)))])
        self.broadcast(data)
        return data


@fault("failure.buffer-unchanged", "a failed all-reduce changes the caller's buffer")
class WorkerReceivesInPlace(Plain):
    def contribute(self, data: Floats) -> Floats:
        self.write_frame(self.peers[0], data)
        self.check_length(self.peers[0], len(data), self.read_count(self.peers[0]))
        for start in range(0, len(data), 65536):
            block = data[start : start + 65536]
            block[:] = self.read_values(self.peers[0], len(block))
        return data


@fault(
    "failure.end-of-stream",
    "the end of the stream is not reported as an error",
    trigger="only when the stream ends before a frame",
)
class EndIsAnEmptyFrame(Plain):
    def read_count(self, connection: Socket) -> int:
        first = self.read_some(connection, 1)
        return int.from_bytes(first + self.read(connection, 3), "little") if first else 0


@fault("failure.end-of-stream", "the end of the stream is not reported as an error")
class PadsTruncatedFrame(Plain):
    def read_values(self, connection: Socket, count: int) -> Floats:
        try:
            return super().read_values(connection, count)
        except PortError:
            if count > 2**22:
                raise
            return np.zeros(count, np.float32)


@fault("failure.end-of-stream", "the end of the stream is missed")
class SpinsAtEnd(Plain):
    def read_some(self, connection: Socket, most: int) -> bytes:
        while not (piece := super().read_some(connection, most)):
            pass
        return piece


@fault("failure.end-of-stream", "the end of the stream makes the process exit")
class ExitsOnReset(Plain):
    def read_some(self, connection: Socket, most: int) -> bytes:
        try:
            return super().read_some(connection, most)
        except ConnectionResetError:
            raise SystemExit(1) from None


@fault("failure.dead-peer", "a write to a closed connection kills the process with SIGPIPE")
class DiesOfSigpipe(Plain):
    def after_failure(self) -> None:
        pass

    def write(self, connection: Socket, data: bytes) -> None:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        super().write(connection, data)


@fault("failure.huge-count", "a huge count wraps around, is cut short or is read as signed")
class ByteCountWraps(Plain):
    def read_values(self, connection: Socket, count: int) -> Floats:
        return super().read_values(connection, count % 2**30)


@fault("failure.huge-count", "a huge count wraps around, is cut short or is read as signed")
class SignedCount(Plain):
    def read_count(self, connection: Socket) -> int:
        return max(0, int.from_bytes(self.read(connection, 4), "little", signed=True))


@fault("failure.write-reported", "a write to a dead peer is reported as a success")
class IgnoresWriteErrors(Plain):
    def write(self, connection: Socket, data: bytes) -> None:
        with suppress(ConnectionError):
            super().write(connection, data)


@fault("failure.others-told", "a failed round leaves the other workers waiting")
class KeepsConnectionsOpen(Plain):
    has_failed = False

    def after_failure(self) -> None:
        self.has_failed = True
        if not self.peers:
            self.close()

    def reduce(self, data: Floats) -> Floats:
        if self.has_failed:
            raise PortError("an earlier call failed")
        return super().reduce(data)


@fault("failure.noticed-promptly", "the coordinator watches only the worker that it is reading")
class ReadsInTurn(Plain):
    def collect(self, length: int) -> dict[Socket, Floats]:
        return {connection: self.read_share(connection, length) for connection in self.peers}


@fault("mismatch.no-stale-round", "bytes of a failed round are used in the next one")
class LeavesPayloadUnread(Plain):
    def after_failure(self) -> None:
        if not self.peers:
            self.close()

    def read_share(self, connection: Socket, length: int) -> Floats:
        self.check_length(connection, length, self.read_count(connection))
        return self.read_values(connection, length)


@fault("failure.dead-peer", "a peer's reset makes the process exit, even between calls")
class UnhandledSocketError(Plain):
    def close(self) -> None:
        if any(
            peer.fileno() >= 0 and peer.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            for peer in self.peers
        ):
            raise SystemExit(1)
        super().close()
