"""Runs a world in which every rank is a real process, of one implementation or of several."""

import math
from collections.abc import Sequence

from conformance.harness.expect import setup
from conformance.harness.rank import AdapterCall, Rank
from conformance.harness.world import World
from conformance.model.implementation import Implementation
from conformance.model.violation import Arrays, Check, ViolationError
from conformance.spec.arrays import Bits, same
from conformance.spec.oracle import rank_order_sum
from conformance.system import sock_diag

_RETRY_SECONDS = 0.02


class ProcessWorld:
    """One adapter for each member. `ranks[0]` is the coordinator."""

    def __init__(self, world: World, members: Sequence[Implementation]) -> None:
        self.world = world
        mixed = len({member.name for member in members}) > 1
        self.ranks = world.spawn_all(
            [
                (f"rank {number} ({member.name})" if mixed else f"rank {number}", member)
                for number, member in enumerate(members)
            ]
        )
        self.fresh = world.fresh

    @classmethod
    def of(cls, world: World, size: int, order: Sequence[int] | None = None) -> "ProcessWorld":
        """Start and join `size` ranks of the implementation under test, as a set-up step."""
        with setup():
            return cls(world, [world.implementation] * size).join(order)

    def join(self, order: Sequence[int] | None = None) -> "ProcessWorld":
        size = len(self.ranks)
        joining = self.world.start_coordinator(size, self.ranks[0])
        for number in order or range(1, size):
            self.join_worker(joining, self.ranks[number], number, size).expect_ok()
        joining.expect_ok()
        return self

    def join_worker(self, joining: AdapterCall, rank: Rank, number: int, size: int) -> AdapterCall:
        """Ask a worker to join, and retry for as long as the coordinator may not be listening."""
        loop, port = self.world.loop, self.world.port
        if sock_diag.can_see_listeners():
            seconds = loop.timeout if loop.has_deadlines else math.inf
            loop.poll(seconds, lambda: joining.reply or sock_diag.is_listening(port))
        for _ in range(1 + int(loop.timeout / _RETRY_SECONDS)):
            joining.expect_waiting(f"for rank {number}", seconds=0)
            was_listening = sock_diag.is_listening(port)
            attempt = self.world.start_worker(number, size, rank)
            if attempt.succeeds() or was_listening:
                break
            if loop.pause(_RETRY_SECONDS, until=joining.has_replied):
                break
        return attempt

    def check_round(self, length: int) -> None:
        self.check_allreduce([self.fresh(length) for _ in self.ranks])

    def start_allreduce(self, inputs: Sequence[Bits]) -> list[AdapterCall]:
        self.world.loop.allow_for(sum(map(len, inputs)))
        return [rank.allreduce(values) for rank, values in zip(self.ranks, inputs, strict=True)]

    def check_allreduce(self, inputs: Sequence[Bits]) -> None:
        calls = self.start_allreduce(inputs)
        self.expect_all_ok(calls)
        results = [call.values() for call in calls]
        total = rank_order_sum(inputs)
        # These two facts let the diagnosis tell a wrong sum from a right sum that one rank spoilt.
        all_agree = len(results) > 1 and all(same(results[0], result) for result in results)
        any_is_right = any(same(total, result) for result in results)
        for call, own, result in zip(calls, inputs, results, strict=True):
            arrays = Arrays(
                total, result, tuple(inputs) if all_agree else (), own if any_is_right else None
            )
            call.compare(arrays, any_nan=True)

    def check_transfer(self, worker: int, values: Bits, *, upward: bool) -> None:
        """Check one frame between a worker and the coordinator. If `upward`, the worker sends."""
        ends = [(self.ranks[0], worker - 1), (self.ranks[worker], 0)]
        (sender, to_index), (receiver, from_index) = reversed(ends) if upward else ends
        receiving = receiver.recv(from_index)
        self.expect_all_ok([sender.send(to_index, values), receiving])
        receiving.expect_values(values)

    def check_mismatch(self, lengths: Sequence[int]) -> None:
        """Check that a round with these lengths fails on every rank, and changes no buffer."""
        inputs = [self.fresh(length) for length in lengths]
        coordinating, *working = self.start_allreduce(inputs)
        coordinating.expect_error()
        self.ranks[0].expect_buffer_unchanged(inputs[0])
        # A worker may keep waiting until the coordinator is gone.
        self.ranks[0].close().wait()
        self.world.dismiss(self.ranks[0])
        for call, values in zip(working, inputs[1:], strict=True):
            call.expect_error()
            call.rank.expect_buffer_unchanged(values)

    def expect_all_ok(self, calls: Sequence[AdapterCall]) -> None:
        """Wait for all calls to succeed. Report the first error, not the hangs that it causes."""

        def refused() -> list[AdapterCall]:
            return [call for call in calls if call.reply and call.reply.status != "ok"]

        if not self.world.loop.wait(lambda: refused() or all(call.reply for call in calls)):
            raise ViolationError(next(call for call in calls if not call.reply).hang(Check.SUCCESS))
        for call in refused():
            call.expect_ok()
