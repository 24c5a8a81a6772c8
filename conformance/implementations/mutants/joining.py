"""Faults in the join, in peer indices, and in the rank and world size that a port reports."""

import socket
import time
from contextlib import suppress

from conformance.implementations.mutants.plain import Plain, PortError, Socket, read_now
from conformance.implementations.mutants.registry import fault
from conformance.implementations.serving import Floats


@fault("join.rank-little-endian", "the rank is big-endian")
class BigEndianRank(Plain):
    def encode_rank(self, rank: int) -> bytes:
        return rank.to_bytes(4, "big")

    def decode_rank(self, data: bytes) -> int:
        return int.from_bytes(data, "big")


@fault("join.rank-little-endian", "the rank is announced counting from 0")
class ZeroBasedRank(Plain):
    def encode_rank(self, rank: int) -> bytes:
        return super().encode_rank(rank - 1)

    def decode_rank(self, data: bytes) -> int:
        return super().decode_rank(data) + 1


@fault(
    "join.rank-little-endian",
    "the rank is cut to 8 bits",
    trigger="passes as rank 255 and fails as rank 256",
)
class AnnouncesOneByteOfRank(Plain):
    def encode_rank(self, rank: int) -> bytes:
        return super().encode_rank(rank & 0xFF)


@fault("join.rank-little-endian", "the rank is followed by other bytes")
class AnnouncesWorldSize(Plain):
    def encode_rank(self, rank: int) -> bytes:
        return super().encode_rank(rank) + super().encode_rank(self.world_size or 0)


@fault("join.no-answer", "the coordinator answers a worker's rank")
class AcknowledgesRank(Plain):
    def admit(self, slots: dict[int, Socket], rank: int, connection: Socket) -> None:
        super().admit(slots, rank, connection)
        self.write(connection, b"\x01")


@fault("join.no-answer", "the worker waits for an answer to its rank")
class WaitsForWorldSize(Plain):
    def announce(self) -> None:
        super().announce()
        self.world_size = self.read_count(self.peers[0])


@fault("join.waits-for-all", "the join returns before every worker has announced itself")
class DoneAtHighestRank(Plain):
    def is_full(self, slots: dict[int, Socket], size: int) -> bool:
        return size == 1 or size - 1 in slots


@fault("join.world-size-positive", "a world size of 0 is not refused")
class AcceptsEmptyWorld(Plain):
    def check_world_size(self, size: int) -> None:
        super().check_world_size(size or 1)


@fault("join.worker-rank-positive", "worker rank 0 is not refused")
class WorkerOfRankZero(Plain):
    def check_worker_rank(self, rank: int) -> None:
        super().check_worker_rank(rank or 1)


@fault("join.worker-rank-positive", "the worker checks its rank only after connecting")
class ChecksOwnRankLate(Plain):
    def check_worker_rank(self, rank: int) -> None:
        pass

    def announce(self) -> None:
        super().check_worker_rank(self.rank)
        super().announce()


@fault("join.rank-in-range", "a rank equal to the world size does not end the join with an error")
class RankBoundOffByOne(Plain):
    def check_rank(self, rank: int, size: int) -> None:
        super().check_rank(rank, size + 1)


@fault("join.rank-in-range", "rank 0 does not end the join with an error")
class AdmitsRankZero(Plain):
    def check_rank(self, rank: int, size: int) -> None:
        super().check_rank(rank or 1, size)


@fault("join.rank-in-range", "rank 0 does not end the join with an error")
class IgnoresBadRanks(Plain):
    def read_rank(self, connection: Socket) -> int | None:
        rank = super().read_rank(connection)
        return rank if rank and rank < (self.world_size or 0) else None


@fault("join.bad-announcement", "a rank far out of range is taken for a worker")
class ReadsTwoBytesOfRank(Plain):
    def decode_rank(self, data: bytes) -> int:
        return super().decode_rank(data[:2])


@fault("join.bad-announcement", "fewer than four bytes are taken for a rank")
class PadsShortRank(Plain):
    def read_rank(self, connection: Socket) -> int | None:
        data = b""
        with suppress(OSError):
            while len(data) < 4 and (piece := self.read_some(connection, 4 - len(data))):
                data += piece
        rank = self.decode_rank(data)
        return rank if len(data) == 4 or 0 < rank < 2**24 else None


@fault("join.nobody-listening", "the worker reports success without a connection")
class IgnoresRefusedConnect(Plain):
    def work(self, address: str, rank: int, size: int) -> None:
        self.check_worker_rank(rank)
        with suppress(PortError):
            super().work(address, rank, size)


@fault("join.starts-afresh", "a new transport keeps state from an earlier one")
class SlotsOutliveFailedJoin(Plain):
    admitted = 0

    def admit(self, slots: dict[int, Socket], rank: int, connection: Socket) -> None:
        super().admit(slots, rank, connection)
        type(self).admitted += 1

    def is_full(self, slots: dict[int, Socket], size: int) -> bool:
        is_full = self.admitted >= size - 1
        if is_full:
            type(self).admitted = 0
        return is_full


@fault(
    "peer.index-follows-rank",
    "peers are indexed in the order of connecting",
    trigger="only when the workers connect out of rank order",
)
class PeersInConnectOrder(Plain):
    def arrange(self, slots: dict[int, Socket]) -> list[Socket]:
        return list(slots.values())


@fault("peer.index-follows-rank", "a peer index reaches the wrong rank")
class PeersSortedAsText(Plain):
    def arrange(self, slots: dict[int, Socket]) -> list[Socket]:
        return [slots[rank] for rank in sorted(slots, key=str)]


@fault("peer.index-in-range", "a peer index out of range is not refused")
class WorkerIgnoresIndex(Plain):
    def peer(self, index: int) -> Socket:
        return super().peer(0 if self.rank else index)


@fault("peer.index-in-range", "a bad peer index leaves the transport unusable")
class BadIndexCloses(Plain):
    def peer(self, index: int) -> Socket:
        with self.call():
            return super().peer(index)


@fault("peer.independent", "recv takes a frame from another peer that has one ready")
class ReceivesFromAnyone(Plain):
    def recv(self, index: int) -> Floats:
        ready = self.first_readable([self.peer(index), *self.peers], "a frame")
        return super().recv(self.peers.index(ready))


@fault("info.rank", "the transport reports a wrong rank")
class EveryWorkerIsRankOne(Plain):
    def announce(self) -> None:
        super().announce()
        self.rank = 1


@fault("info.world-size", "the transport reports a wrong world size")
class CountsOnlyWorkers(Plain):
    def arrange(self, slots: dict[int, Socket]) -> list[Socket]:
        self.world_size = len(slots)
        return super().arrange(slots)


@fault(
    "range.world-size",
    "the coordinator cannot join a world this large",
    trigger="passes with 255 workers and fails with 256",
)
class OneByteWorldSize(Plain):
    def check_world_size(self, size: int) -> None:
        super().check_world_size(size if size <= 256 else 0)


@fault("join.rank-little-endian", "the worker connects more than once")
class ConnectsTwice(Plain):
    def announce(self) -> None:
        super().announce()
        self.accepted.append(self.connect(*self.peers[0].getpeername()[:2]))


@fault("join.rank-little-endian", "the worker does not write its rank when it joins")
class NeverAnnounces(Plain):
    def announce(self) -> None:
        pass


@fault("join.waits-for-all", "the coordinator waits for one worker too many")
class WaitsForASpareWorker(Plain):
    def gather(self, listener: Socket, size: int) -> dict[int, Socket]:
        return super().gather(listener, size + 1)


@fault("peer.index-follows-rank", "a peer index is taken for the peer's rank")
class IndexIsRank(Plain):
    def peer(self, index: int) -> Socket:
        if not (self.rank or index):
            raise PortError("rank 0 is not its own peer")
        return super().peer(index if self.rank else index - 1)


@fault("peer.index-follows-rank", "the join fails unless workers connect in rank order")
class NeedsRanksInOrder(Plain):
    def arrange(self, slots: dict[int, Socket]) -> list[Socket]:
        if list(slots) != sorted(slots):
            raise PortError("a rank came out of turn")
        return super().arrange(slots)


@fault("peer.independent", "a call on one peer spoils what was read ahead from another")
class DropsReadAheadOnChangeOfPeer(Plain):
    last: int | None = None

    def recv(self, index: int) -> Floats:
        if self.last is not None and self.last != index:
            read_now(self.peers[self.last], 4096)
        values = super().recv(index)
        self.last = index
        return values


@fault("peer.independent", "a call on one peer is disturbed by another peer's bytes")
class FinishesOtherFramesFirst(Plain):
    """Delays a `recv` while a peer of lower index has sent only part of a count or a value."""

    def recv(self, index: int) -> Floats:
        for other in self.peers[:index]:
            while len(read_now(other, 16, socket.MSG_PEEK)) % 4:
                time.sleep(0.05)
        return super().recv(index)
