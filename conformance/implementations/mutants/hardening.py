"""Faults against `should` rules: ports that work, but not under all conditions."""

import os
import select
import signal
import socket
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from conformance.implementations.mutants.plain import Plain, PortError, Socket
from conformance.implementations.mutants.registry import fault
from conformance.implementations.serving import Floats


@fault("frame.signalling-nan", "signalling NaNs are quietened")
class PassesThroughDouble(Plain):
    def recv(self, index: int) -> Floats:
        with np.errstate(all="ignore"):
            return super().recv(index).astype(np.float64).astype(np.float32)


@fault("join.duplicate-rank", "a duplicate rank is accepted")
class DuplicateReplaces(Plain):
    admitted = 0

    def admit(self, slots: dict[int, Socket], rank: int, connection: Socket) -> None:
        slots[rank] = connection
        self.admitted += 1

    def is_full(self, slots: dict[int, Socket], size: int) -> bool:
        return self.admitted >= size - 1


@fault("join.strays-ignored", "a stray connection ends the join")
class StrayEndsJoin(Plain):
    def read_rank(self, connection: Socket) -> int | None:
        return self.decode_rank(self.read(connection, 4))


@fault("join.strays-ignored", "a stray connection ends the join")
class ShortTlsHelloIsARank(Plain):
    first_stray_rank = 2**24


@fault("join.strays-ignored", "a stray connection blocks the join")
class SilenceBlocksJoin(Plain):
    """Watches only the oldest unannounced connection, and accepts no other meanwhile."""

    def first_readable(self, connections: Sequence[Socket], subject: str) -> Socket:
        return super().first_readable(connections if self.peers else connections[:1], subject)


@fault("join.failure-releases-workers", "a failed join leaves its connections open")
class FailedJoinLeaks(Plain):
    def after_failure(self) -> None:
        if not self.peers:
            for connection in self.accepted:
                connection.detach()
        self.close()


@fault("info.worker-world-size", "the transport reports a wrong world size")
class WorkerSaysTwo(Plain):
    def announce(self) -> None:
        super().announce()
        self.world_size = 2


@fault("allreduce.aggregator", "the elements of the sum are not stored in the caller's array")
class AggregatesACopy(Plain):
    def aggregate(self, data: Floats) -> None:
        super().aggregate(data.copy())


@fault("allreduce.loopback-pair")
class PairOfCoordinators(Plain):
    def pair_with(self, worker: Plain) -> None:
        pass


@fault("stream.half-close", "a half-close is taken for the end of both directions")
class EndClosesBothWays(Plain):
    def write(self, connection: Socket, data: bytes) -> None:
        with suppress(BlockingIOError):
            connection.setblocking(False)
            if not connection.recv(1, socket.MSG_PEEK):
                raise PortError("write after end")
        super().write(connection, data)


@fault("stream.close-ends-it", "close leaves a connection open")
class CloseSkipsLastPeer(Plain):
    def close(self) -> None:
        if len(self.peers) > 2:
            # The duplicate descriptor keeps the connection open.
            with suppress(OSError):
                os.dup(self.peers[-1].fileno())
        super().close()


@fault("stream.close-ends-it", "a peer that is blocked in a write is not released")
class ShutsDownBeforeItDrains(Plain):
    """Shuts down before it discards unread input. On Linux, the TCP window then stays closed."""

    def hang_up(self, connection: Socket) -> None:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
            while connection.recv(2**20):
                pass
        connection.close()


@fault("address.ipv6", "IPv6 addresses are not understood")
class KeepsBrackets(Plain):
    def parse_address(self, address: str) -> tuple[str, int]:
        host, port = super().parse_address(address)
        if ":" in host:
            raise PortError(f"bad address {address}")
        return host, port


@fault("address.localhost", "a host name is not resolved, or not to all its addresses")
class NumericHostsOnly(Plain):
    def connect(self, host: str, port: int) -> Socket:
        socket.getaddrinfo(host, port, flags=socket.AI_NUMERICHOST)
        return super().connect(host, port)


@fault("address.rebind", "SO_REUSEADDR is not set, or the listener is never closed")
class NoReuseAddress(Plain):
    def listen(self, host: str, port: int) -> Socket:
        listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        listener.bind((host, port))
        listener.listen(self.backlog)
        return listener


@fault("address.bind-as-asked", "the coordinator listens on more addresses than it was given")
class BindsASecondAddress(Plain):
    """Imitates a bind to 0.0.0.0 with a second loopback address, so as not to expose the host."""

    def listen(self, host: str, port: int) -> Socket:
        with suppress(OSError):
            self.accepted.append(super().listen("127.0.0.2", port))
        return super().listen(host, port)


@fault("deadline.join", "the deadline is not applied to the join")
class JoinsForever(Plain):
    def time_left(self) -> float | None:
        return super().time_left() if self.peers else None


@fault("deadline.call", "the deadline starts again whenever bytes arrive")
class DeadlinePerRead(Plain):
    def time_left(self) -> float | None:
        if self.peers:
            self.restart_deadline()
        return super().time_left()


@fault("limit.huge-count", "memory is allocated from an unchecked count")
class AllocatesAtOnce(Plain):
    def read(self, connection: Socket, size: int) -> bytes:
        np.empty(size, np.uint8)
        return super().read(connection, size)


@fault("limit.rank", "a rank beyond 32 bits is not refused")
class RankWraps(Plain):
    def work(self, address: str, rank: int, size: int) -> None:
        super().work(address, rank % 2**32, size)


@fault("limit.world-size", "a world size beyond 32 bits is not refused")
class WorldSizeWraps(Plain):
    def coordinate(self, address: str, size: int) -> None:
        super().coordinate(address, size % 2**32)


@fault("message.original-wording", "errors are not worded as the original's")
class OwnWording(Plain):
    def check_rank(self, rank: int, size: int) -> None:
        if not 0 < rank < size:
            raise PortError("bad handshake")


@fault("message.names-the-rank", "errors do not name the rank at fault")
class BlamesNobody(Plain):
    def name_of(self, connection: Socket) -> str:
        return "a peer"


@fault("deadline.call", "the deadline comes too early")
class DeadlineInMicroseconds(Plain):
    def recv(self, index: int) -> Floats:
        if self.timeout:
            self.timeout /= 1000
        return super().recv(index)


@fault("stream.close-over-unread", "a close over unread input resets the connection")
class ClosesOverUnreadInput(Plain):
    def hang_up(self, connection: Socket) -> None:
        connection.close()


@fault("process.stop-and-continue", "an interrupted system call is not repeated")
class FailsWhenInterrupted(Plain):
    """Imitates a read that fails with EINTR. Python would retry it, so a signal handler raises."""

    def read_some(self, connection: Socket, most: int) -> bytes:
        def interrupt(*_: object) -> None:
            raise PortError("Interrupted system call")

        signal.signal(signal.SIGCONT, interrupt)
        try:
            return super().read_some(connection, most)
        finally:
            signal.signal(signal.SIGCONT, signal.SIG_DFL)


@fault("process.many-descriptors", "a descriptor above 1023 cannot be used, as with select()")
class UsesSelect(Plain):
    def read_some(self, connection: Socket, most: int) -> bytes:
        select.select([connection], [], [], 0)
        return super().read_some(connection, most)


@fault("join.duplicate-rank", "a duplicate rank is accepted")
class DuplicatesInABitMask(DuplicateReplaces):
    """Detects duplicates only below rank 64, like a port that keeps the ranks in a 64-bit mask."""

    def admit(self, slots: dict[int, Socket], rank: int, connection: Socket) -> None:
        if rank < 64 and rank in slots:
            raise PortError(f"duplicate worker rank {rank}")
        super().admit(slots, rank, connection)


@fault("join.strays-ignored", "a stray connection blocks the join")
class EightPendingConnections(Plain):
    """Stops accepting while eight connections have yet to announce a rank."""

    def first_readable(self, connections: Sequence[Socket], subject: str) -> Socket:
        return super().first_readable(connections if self.peers else connections[:8], subject)


@fault("failure.noticed-promptly", "the coordinator watches only the worker that it is reading")
class WatchesSixteenWorkers(Plain):
    def first_readable(self, connections: Sequence[Socket], subject: str) -> Socket:
        everyone, self.awaited = self.awaited, self.awaited[:16]
        try:
            return super().first_readable(connections[:16] if self.peers else connections, subject)
        finally:
            self.awaited = everyone


@fault("deadline.call", "the deadline starts again at each step of a call or join")
class DeadlinePerWrite(Plain):
    def write(self, connection: Socket, data: bytes) -> None:
        for start in range(0, len(data), 2**12):
            self.restart_deadline()
            connection.settimeout(self.time_left())
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)
            connection.sendall(data[start : start + 2**12])


@fault("deadline.join", "the deadline starts again at each step of a call or join")
class DeadlinePerWorker(Plain):
    def admit(self, slots: dict[int, Socket], rank: int, connection: Socket) -> None:
        super().admit(slots, rank, connection)
        self.restart_deadline()


@fault("deadline.call", "the deadline starts again at each step of a call or join")
class DeadlineForEachHalfOfARound(Plain):
    def broadcast(self, total: Floats) -> None:
        self.restart_deadline()
        super().broadcast(total)


@fault("join.duplicate-rank", "a duplicate rank is accepted")
class SlowPathHasNoDuplicateCheck(DuplicateReplaces):
    """Stops checking for duplicates once any announcement has arrived in pieces."""

    saw_split_rank = False

    def read_rank(self, connection: Socket) -> int | None:
        try:
            return super().read_rank(connection)
        except BlockingIOError:
            self.saw_split_rank = True
            raise

    def admit(self, slots: dict[int, Socket], rank: int, connection: Socket) -> None:
        if rank in slots and not self.saw_split_rank:
            raise PortError(f"duplicate worker rank {rank}")
        super().admit(slots, rank, connection)


@fault("peer.outlives-others", "a call on one peer fails because another peer has left")
class AnyResetEndsARecv(Plain):
    def recv(self, index: int) -> Floats:
        values = super().recv(index)
        if any(peer.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) for peer in self.peers):
            raise PortError("connection reset")
        return values


@fault("limit.huge-count", "memory is allocated from an unchecked count")
class AllocatesASignedSize(Plain):
    """Imitates Java's `new byte[4 * count]`, which throws if the size overflows to below 0."""

    def read_values(self, connection: Socket, count: int) -> Floats:
        if 4 * count % 2**32 >= 2**31:
            raise PortError("negative array size")
        np.empty(4 * count % 2**32, np.uint8)
        return super().read_values(connection, count)
