"""Faults in the exchange of an all-reduce."""

import socket

import numpy as np

from conformance.implementations.mutants.plain import Plain, PortError, Socket
from conformance.implementations.mutants.registry import fault
from conformance.implementations.serving import Floats


@fault("allreduce.star", "the elements of the sum are not stored in the caller's array")
class CoordinatorKeepsOwnValues(Plain):
    def store(self, data: Floats, total: Floats) -> None:
        if self.rank:
            data[:] = total


@fault("allreduce.star", "the sum is added to the caller's array instead of replacing it")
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


@fault("allreduce.star", "the values of the last rank are sent instead of the sum")
class AssignsInsteadOfAdding(Plain):
    def add(self, total: Floats, values: Floats) -> Floats:
        return values


@fault(
    "allreduce.star",
    "the sum is not sent to every worker",
    trigger="passes with 8 workers and fails with 9",
)
class BroadcastsToEight(Plain):
    def broadcast(self, total: Floats) -> None:
        for connection in self.peers[:8]:
            self.write_frame(connection, total)


@fault("allreduce.empty", "an empty all-reduce does not exchange its frames")
class SkipsEmptyRound(Plain):
    def allreduce_sum(self, data: Floats) -> None:
        if len(data):
            super().allreduce_sum(data)


@fault("allreduce.world-of-one", "a world of 1 is not handled")
class NeedsAWorker(Plain):
    def reduce(self, data: Floats) -> Floats:
        self.peer(0)
        return super().reduce(data)


@fault("allreduce.any-length", "the last elements are not summed")
class VectorLoopWithoutTail(Plain):
    def add(self, total: Floats, values: Floats) -> Floats:
        body = len(total) // 8 * 8
        return np.concatenate([total[:body] + values[:body], total[body:]])


@fault(
    "allreduce.any-length",
    "the last elements are not summed",
    trigger="passes with 131,072 elements and fails with 131,073",
)
class SumsOneBlockOnly(Plain):
    def add(self, total: Floats, values: Floats) -> Floats:
        return np.concatenate([total[:131072] + values[:131072], total[131072:]])


@fault("allreduce.any-sequence", "values of an earlier round are added in", trigger="from round 2")
class KeepsAccumulator(Plain):
    last: Floats | None = None

    def add_up(self, inputs: list[Floats]) -> Floats:
        stale = [self.last] if self.last is not None and len(self.last) == len(inputs[0]) else []
        self.last = super().add_up(stale + inputs)
        return self.last


@fault(
    "allreduce.any-sequence",
    "likely: a counter or a buffer overflows as calls add up",
    trigger="from round 256",
)
class RoundCounterOverflows(Plain):
    rounds = 0

    def store(self, data: Floats, total: Floats) -> None:
        self.rounds += 1
        if self.rounds > 255:
            raise PortError("out of sequence")
        super().store(data, total)


@fault("allreduce.real-processes")
class OneWorkerForEachHost(Plain):
    """Binds the same local port in every worker, so it fails only with two real workers."""

    def connect(self, host: str, port: int) -> Socket:
        self.accepted.append(socket.socket(type=socket.SOCK_DGRAM))
        self.accepted[-1].bind(("127.0.0.2", port))
        return super().connect(host, port)


@fault("allreduce.star", "divided by the world size")
class WorkerAverages(Plain):
    def store(self, data: Floats, total: Floats) -> None:
        data[:] = total / np.float32(self.world_size) if self.rank else total


@fault("mismatch.is-an-error", "a frame of another length than the buffer's is not refused")
class WorkerTrustsLength(Plain):
    def read_share(self, connection: Socket, length: int) -> Floats:
        if self.rank:
            return np.resize(self.read_frame(connection), length)
        return super().read_share(connection, length)


@fault(
    "mismatch.is-an-error",
    "a frame of another length than the buffer's is not refused",
    trigger="only when the peer's frame is longer than the buffer",
)
class AcceptsLongerFrames(Plain):
    def read_share(self, connection: Socket, length: int) -> Floats:
        values = self.read_frame(connection)[:length]
        self.check_length(connection, length, len(values))
        return values


@fault(
    "mismatch.is-an-error",
    "a frame of another length than the buffer's is not refused",
    trigger="passes with the peer of rank 1 and fails with rank 2",
)
class ChecksFirstWorkerOnly(Plain):
    def read_share(self, connection: Socket, length: int) -> Floats:
        if connection is self.peers[0]:
            return super().read_share(connection, length)
        return np.resize(self.read_frame(connection), length)


@fault("mismatch.is-an-error", "a frame of another length than the buffer's is not refused")
class BroadcastsOneElement(Plain):
    """Accepts a frame of one element, which numpy then broadcasts to the buffer's length."""

    def check_length(self, connection: Socket, own: int, other: int) -> None:
        if other != 1:
            super().check_length(connection, own, other)


@fault("mismatch.no-result", "the coordinator sends a result although the round failed")
class SendsPartialSum(Plain):
    def reduce(self, data: Floats) -> Floats:
        try:
            return super().reduce(data)
        except PortError:
            self.broadcast(data)
            raise


@fault("allreduce.any-sequence", "a call depends on the length of an earlier one")
class RemembersFirstLength(Plain):
    length: int | None = None

    def allreduce_sum(self, data: Floats) -> None:
        self.length = len(data) if self.length is None else self.length
        if self.length != len(data):
            raise PortError("the length has changed")
        super().allreduce_sum(data)
