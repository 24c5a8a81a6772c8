"""Faults in joining, in peer indices and in what a rank knows."""

from contextlib import suppress

from conformance.implementations.mutants.plain import Plain, PortError, Socket
from conformance.implementations.mutants.registry import fault
from conformance.implementations.serving import Floats


@fault("join.rank-little-endian", "the rank is big-endian")
class BigEndianRank(Plain):
    def encode_rank(self, rank: int) -> bytes:
        return rank.to_bytes(4, "big")

    def decode_rank(self, data: bytes) -> int:
        return int.from_bytes(data, "big")


@fault("join.rank-little-endian", "counting from 0")
class ZeroBasedRank(Plain):
    def encode_rank(self, rank: int) -> bytes:
        return super().encode_rank(rank - 1)

    def decode_rank(self, data: bytes) -> int:
        return super().decode_rank(data) + 1


@fault("join.rank-little-endian", "cut to 8 bits")
class AnnouncesOneByteOfRank(Plain):
    def encode_rank(self, rank: int) -> bytes:
        return super().encode_rank(rank & 0xFF)


@fault("join.rank-little-endian", "followed by other bytes")
class AnnouncesWorldSize(Plain):
    def encode_rank(self, rank: int) -> bytes:
        return super().encode_rank(rank) + super().encode_rank(self.world_size or 0)


@fault("join.no-answer", "answers a worker's rank")
class AcknowledgesRank(Plain):
    def admit(self, slots: dict[int, Socket], rank: int, connection: Socket) -> None:
        super().admit(slots, rank, connection)
        self.write(connection, b"\x01")


@fault("join.no-answer", "waits for an answer")
class WaitsForWorldSize(Plain):
    def announce(self) -> None:
        super().announce()
        self.world_size = self.read_count(self.peers[0])


@fault("join.waits-for-all", "before every worker")
class DoneAtHighestRank(Plain):
    def is_full(self, slots: dict[int, Socket], size: int) -> bool:
        return size == 1 or size - 1 in slots


@fault("join.world-size-positive", "world size of 0")
class AcceptsEmptyWorld(Plain):
    def check_world_size(self, size: int) -> None:
        super().check_world_size(size or 1)


@fault("join.worker-rank-positive", "worker rank 0")
class WorkerOfRankZero(Plain):
    def check_worker_rank(self, rank: int) -> None:
        super().check_worker_rank(rank or 1)


@fault("join.worker-rank-positive", "only after connecting")
class ChecksOwnRankLate(Plain):
    def check_worker_rank(self, rank: int) -> None:
        pass

    def announce(self) -> None:
        super().check_worker_rank(self.rank)
        super().announce()


@fault("join.rank-in-range", "equal to the world size")
class RankBoundOffByOne(Plain):
    def check_rank(self, rank: int, size: int) -> None:
        super().check_rank(rank, size + 1)


@fault("join.rank-in-range", "rank 0 does not end")
class AdmitsRankZero(Plain):
    def check_rank(self, rank: int, size: int) -> None:
        super().check_rank(rank or 1, size)


@fault("join.rank-in-range", "does not end the join")
class IgnoresBadRanks(Plain):
    def read_rank(self, connection: Socket) -> int | None:
        rank = super().read_rank(connection)
        return rank if rank and rank < (self.world_size or 0) else None


@fault("join.bad-announcement", "far out of range", "a stray connection ends")
class ReadsTwoBytesOfRank(Plain):
    def decode_rank(self, data: bytes) -> int:
        return super().decode_rank(data[:2])


@fault("join.bad-announcement", "fewer than four bytes", "a stray connection ends")
class PadsShortRank(Plain):
    def read_rank(self, connection: Socket) -> int | None:
        data = b""
        with suppress(OSError):
            while len(data) < 4 and (piece := self.read_some(connection, 4 - len(data))):
                data += piece
        return rank if 0 < (rank := self.decode_rank(data)) < 2**24 or len(data) == 4 else None


@fault("join.nobody-listening", "reported as a success", "without connecting")
class IgnoresRefusedConnect(Plain):
    def work(self, address: str, rank: int, size: int) -> None:
        self.check_worker_rank(rank)
        with suppress(PortError):
            super().work(address, rank, size)


@fault("join.starts-afresh")
class SlotsOutliveFailedJoin(Plain):
    joined = 0

    def admit(self, slots: dict[int, Socket], rank: int, connection: Socket) -> None:
        super().admit(slots, rank, connection)
        type(self).joined += 1

    def is_full(self, slots: dict[int, Socket], size: int) -> bool:
        is_full = self.joined >= size - 1
        type(self).joined *= not is_full
        return is_full


@fault("peer.index-follows-rank", "reaches the wrong rank", "order of connecting", "rank order")
class PeersInConnectOrder(Plain):
    def arrange(self, slots: dict[int, Socket]) -> list[Socket]:
        return list(slots.values())


@fault("peer.index-follows-rank", "reaches the wrong rank", "in rank order")
class PeersSortedAsText(Plain):
    def arrange(self, slots: dict[int, Socket]) -> list[Socket]:
        return [slots[rank] for rank in sorted(slots, key=str)]


@fault("peer.index-in-range", "index out of range")
class WorkerIgnoresIndex(Plain):
    def peer(self, index: int) -> Socket:
        return super().peer(0 if self.rank else index)


@fault("peer.index-in-range", "leaves the transport unusable")
class BadIndexCloses(Plain):
    def peer(self, index: int) -> Socket:
        with self.call():
            return super().peer(index)


@fault("peer.independent", "from another peer", "reaches the wrong rank")
class ReceivesFromAnyone(Plain):
    def recv(self, index: int) -> Floats:
        ready = self.first_readable([self.peer(index), *self.peers], "a frame")
        return super().recv(self.peers.index(ready))


@fault("info.rank", "wrong rank")
class EveryWorkerIsRankOne(Plain):
    def announce(self) -> None:
        super().announce()
        self.rank = 1


@fault("info.world-size", "wrong world size")
class CountsOnlyWorkers(Plain):
    def arrange(self, slots: dict[int, Socket]) -> list[Socket]:
        self.world_size = len(slots)
        return super().arrange(slots)


@fault("range.world-size")
class OneByteWorldSize(Plain):
    def check_world_size(self, size: int) -> None:
        super().check_world_size(size if size <= 256 else 0)
