"""Runs the port in one role, with scripted peers as all the other ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conformance.harness.expect import (
    expect_announcement,
    expect_end,
    expect_frame,
    expect_silence,
    setup,
)
from conformance.harness.rank import AdapterCall, Rank
from conformance.harness.world import World
from conformance.model.violation import Arrays
from conformance.network.peer import ScriptedPeer
from conformance.spec.arrays import Bits
from conformance.spec.oracle import rank_order_sum

# The join waits up to this long after each worker, so that a small listen backlog does not
# overflow.
_JOIN_PACE_SECONDS = 0.005
# An idle coordinator gets this long to read a frame that arrives out of rank order.
_ARRIVAL_SECONDS = 0.01


class ScriptedWorld:
    """One real rank and its scripted peers. `peers[i]` is the port's peer index `i`."""

    def __init__(
        self, world: World, rank: Rank, peers: Sequence[ScriptedPeer], role: str | None = None
    ) -> None:
        self.world = world
        self.rank = rank
        self.peers = list(peers)
        self.is_coordinator = (role or world.role) == "coordinator"
        self.fresh = world.fresh
        self._events_of_join = len(world.recorder.events)

    @staticmethod
    def check_join(
        world: World,
        size: int = 2,
        *,
        order: Sequence[int] | None = None,
        number: int | None = None,
        rank: Rank | None = None,
        role: str | None = None,
    ) -> "ScriptedWorld":
        """Join a world of `size` ranks, with the port in `role` or else in the case's role.

        For a coordinator, the scripted workers connect in `order`. A worker gets the rank `number`,
        by default the highest. `rank` is the adapter to use, if the case already has one.
        """
        if (role or world.role) == "worker":
            number = number or size - 1
            world.listen()
            joining = world.start_worker(number, size, rank)
            joining.expect_ok()
            coordinator = world.accepted()
            expect_announcement(coordinator, number)
            return ScriptedWorld(world, joining.rank, [coordinator], "worker")
        joining = world.start_coordinator(size, rank)
        workers = {}
        for worker in order or range(1, size):
            workers[worker] = world.scripted_worker(worker)
            workers[worker].settle(_JOIN_PACE_SECONDS)
        joining.expect_ok()
        joined = ScriptedWorld(
            world, joining.rank, [workers[key] for key in sorted(workers)], "coordinator"
        )
        joined.expect_silence()
        return joined

    # `join` is `check_join` as a set-up step, for a case that tests something else.
    join = staticmethod(setup()(check_join))

    def inputs(self, length: int, *, exact: bool = False) -> list[Bits]:
        """Return fresh values for a round: the port's first, and then each peer's.

        With `exact`, the values have short mantissas and add without rounding, so that a rounding
        fault cannot fail the case.
        """
        inputs = [self.fresh(length) for _ in range(len(self.peers) + 1)]
        return [values & np.uint32(0xFFFFF000) for values in inputs] if exact else inputs

    def check_send(self, values: Bits, index: int = 0) -> None:
        sending = self.rank.send(index, values)
        sending.expect_ok()
        peer = self.peers[index]
        # Check the other peers first, so that a frame sent to the wrong peer is reported as such.
        if others := [other for other in self.peers if other is not peer]:
            self.world.loop.wait(
                lambda: any(reader.inbox or reader.ended for reader in self.peers), 0.2
            )
            for other in others:
                expect_silence(other)
        expect_frame(peer, values, during=sending)
        expect_silence(peer)

    def check_recv(self, values: Bits, index: int = 0) -> None:
        receiving = self.rank.recv(index)
        self.peers[index].send_frame(values)
        receiving.expect_values(values)

    def check_both_ways(self, length: int, index: int = 0) -> None:
        self.check_send(self.fresh(length), index)
        self.check_recv(self.fresh(length), index)

    def check_round(self, length: int) -> None:
        self.check_allreduce(self.inputs(length))

    def check_allreduce(
        self, inputs: Sequence[Bits], arrival: Sequence[int] | None = None, verb: str = "allreduce"
    ) -> None:
        """Check one whole round. `arrival` lists the ranks in the order that they write."""
        reduction = self.start_allreduce(inputs, verb)
        for number in arrival or range(1, len(self.peers) + 1):
            self.peers[number - 1].send_frame(reduction.due[number - 1])
            if arrival and number != arrival[-1]:
                self.peers[number - 1].await_effect(_ARRIVAL_SECONDS)
        reduction.expect_sum()

    def start_allreduce(self, inputs: Sequence[Bits], verb: str = "allreduce") -> "Reduction":
        """Begin a round, up to the point where the implementation waits for its peers."""
        return self.follow(self.rank.request(verb, inputs[0]), inputs)

    def follow(self, call: AdapterCall, inputs: Sequence[Bits]) -> "Reduction":
        """Like `start_allreduce`, but for a request that has already been made."""
        if not self.is_coordinator:
            expect_frame(self.peers[0], inputs[0], during=call, any_nan=True)
        total = rank_order_sum(inputs)
        return Reduction(self, call, inputs, total, inputs[1:] if self.is_coordinator else [total])

    def due(self, inputs: Sequence[Bits]) -> Sequence[Bits]:
        """Return the values that each peer must write to the port in a round with these inputs."""
        return inputs[1:] if self.is_coordinator else [rank_order_sum(inputs)]

    def check_usable(self) -> None:
        """Check a send and a recv on every peer, and then an all-reduce."""
        for index in range(len(self.peers)):
            self.check_send(self.fresh(3), index)
            self.check_recv(self.fresh(2), index)
        self.check_allreduce(self.inputs(5, exact=True))

    def forget_calls(self) -> None:
        """Replace the events since the join by a count, to keep a long case's memory small.

        Call this only when every frame so far has been checked.
        """
        self.world.recorder.elide(self.rank.name, self._events_of_join)

    def expect_silence(self) -> None:
        for peer in self.peers:
            expect_silence(peer)

    def shut_down(self) -> None:
        """Close the transport and end the process, so that the peers have all its bytes."""
        self.rank.close().wait()
        self.world.dismiss(self.rank)
        for peer in self.peers:
            expect_end(peer)


@dataclass(frozen=True)
class Reduction:
    """An all-reduce in progress. `due[i]` is what peer `i` must write for the round to finish."""

    scripted: ScriptedWorld
    call: AdapterCall
    inputs: Sequence[Bits]
    total: Bits
    due: Sequence[Bits]

    def deliver_except(self, index: int | None = None) -> None:
        """Make every peer write its frame, except the peer at `index`."""
        for other, peer in enumerate(self.scripted.peers):
            if other != index:
                peer.send_frame(self.due[other])

    def expect_sum(self) -> None:
        self.call.expect_ok()
        if self.scripted.is_coordinator:
            for peer in self.scripted.peers:
                expect_frame(peer, self.total, during=self.call, any_nan=True, addends=self.inputs)
        self.call.compare(Arrays(self.total, self.call.values(), own=self.inputs[0]), any_nan=True)
        self.scripted.expect_silence()
