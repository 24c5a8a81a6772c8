"""Faults in the exchange of an all-reduce."""

import numpy as np

from conformance.implementations.mutants.plain import Plain, PortError, Socket
from conformance.implementations.mutants.registry import fault
from conformance.implementations.serving import Floats


@fault("allreduce.star", "not stored in the caller's array")
class CoordinatorKeepsOwnValues(Plain):
    def store(self, data: Floats, total: Floats) -> None:
        if self.rank:
            data[:] = total


@fault("allreduce.star", "added to the caller's array")
class WorkerAddsResult(Plain):
    def store(self, data: Floats, total: Floats) -> None:
        data[:] = data + total if self.rank else total


@fault("allreduce.star", "divided by the world size")
class Averages(Plain):
    def add_up(self, inputs: list[Floats]) -> Floats:
        return super().add_up(inputs) / np.float32(len(inputs))


@fault("allreduce.star", "rank 3 was left out")
class LeavesOutRankThree(Plain):
    def add_up(self, inputs: list[Floats]) -> Floats:
        return super().add_up(inputs[:3] + inputs[4:])


@fault("allreduce.star", "rank 0 was left out")
class LeavesOutOwnValues(Plain):
    def add_up(self, inputs: list[Floats]) -> Floats:
        return super().add_up(inputs[1:] or inputs)


@fault("allreduce.star", "rank 0 was counted twice")
class CountsOwnValuesTwice(Plain):
    def add_up(self, inputs: list[Floats]) -> Floats:
        return super().add_up([inputs[0], *inputs] if self.peers else inputs)


@fault("allreduce.star", "replace the sum")
class AssignsInsteadOfAdding(Plain):
    def add(self, total: Floats, values: Floats) -> Floats:
        return values


@fault("allreduce.star", "not sent to every worker")
class BroadcastsToEight(Plain):
    def broadcast(self, total: Floats) -> None:
        for connection in self.peers[:8]:
            self.write_frame(connection, total)


@fault("allreduce.empty", "an empty all-reduce")
class SkipsEmptyRound(Plain):
    def allreduce_sum(self, data: Floats) -> None:
        if len(data):
            super().allreduce_sum(data)


@fault("allreduce.world-of-one", "a world of 1")
class NeedsAWorker(Plain):
    def reduce(self, data: Floats) -> Floats:
        self.peer(0)
        return super().reduce(data)


@fault("allreduce.any-length", "last elements are not summed")
class VectorLoopWithoutTail(Plain):
    def add(self, total: Floats, values: Floats) -> Floats:
        body = len(total) // 8 * 8
        return np.concatenate([total[:body] + values[:body], total[body:]])


@fault("allreduce.any-length", "last elements are not summed")
class SumsOneBlockOnly(Plain):
    def add(self, total: Floats, values: Floats) -> Floats:
        return np.concatenate([total[:131072] + values[:131072], total[131072:]])


@fault("allreduce.any-sequence", "previous round's sum is added")
class KeepsAccumulator(Plain):
    last: Floats | None = None

    def add_up(self, inputs: list[Floats]) -> Floats:
        stale = [self.last] if self.last is not None and len(self.last) == len(inputs[0]) else []
        self.last = super().add_up(stale + inputs)
        return self.last


@fault("allreduce.any-sequence")
class RoundCounterOverflows(Plain):
    rounds = 0

    def store(self, data: Floats, total: Floats) -> None:
        self.rounds += 1
        if self.rounds > 255:
            raise PortError("out of sequence")
        super().store(data, total)


@fault("allreduce.real-processes", "divided by the world size")
class WorkerAverages(Plain):
    def store(self, data: Floats, total: Floats) -> None:
        data[:] = total / np.float32(self.world_size) if self.rank else total


@fault("mismatch.is-an-error", "length is not checked")
class WorkerTrustsLength(Plain):
    def read_share(self, connection: Socket, length: int) -> Floats:
        if self.rank:
            return np.resize(self.read_frame(connection), length)
        return super().read_share(connection, length)


@fault("mismatch.is-an-error", "length is not checked")
class AcceptsLongerFrames(Plain):
    def read_share(self, connection: Socket, length: int) -> Floats:
        values = self.read_frame(connection)[:length]
        self.check_length(connection, length, len(values))
        return values


@fault("mismatch.is-an-error", "length is not checked")
class ChecksFirstWorkerOnly(Plain):
    def read_share(self, connection: Socket, length: int) -> Floats:
        if connection is self.peers[0]:
            return super().read_share(connection, length)
        return np.resize(self.read_frame(connection), length)


@fault("mismatch.is-an-error", "length is not checked")
class BroadcastsOneElement(Plain):
    def check_length(self, connection: Socket, own: int, other: int) -> None:
        if other != 1:
            super().check_length(connection, own, other)


@fault("mismatch.no-result", "although the round failed", "do not name the rank")
class SendsPartialSum(Plain):
    def reduce(self, data: Floats) -> Floats:
        try:
            return super().reduce(data)
        except PortError:
            self.broadcast(data)
            raise
