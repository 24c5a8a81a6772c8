"""The steps of the scenes in which the program is the coordinator and probe plays its workers."""

from collections.abc import Sequence

import numpy as np

from conformance.harness.expect import setup, take_frame
from conformance.harness.program_peer import ProgramPeer
from conformance.harness.program_world import ProgramWorld
from conformance.model.violation import Check, fail
from conformance.spec.arrays import Bits, differences, show_element
from conformance.spec.decoder import HEADER_BYTES
from conformance.spec.oracle import frame, u32
from conformance.tools.probe import watching
from conformance.tools.probe.script import LONGEST_ROUND, Script

# The check that all workers get the same result. `Check` has no member for it, since only probe
# compares two workers' results.
AGREEMENT = Check.ASSERTION


class Coordinator:
    """The program started as rank 0, with scripted workers that connect in `order` or by rank."""

    def __init__(self, world: ProgramWorld, size: int = 2, order: Sequence[int] = ()) -> None:
        order = order or range(1, size)
        self.world = world
        self.program = world.start_as_coordinator(size)
        self.peers: dict[int, ProgramPeer] = {}
        for rank in order:
            self.peers[rank] = world.join(self.program, rank)
            if len(order) > 1:
                self.peers[rank].announce(rank)
        # A lone worker has not announced its rank yet, since some scenes test the announcement.
        self.peer = self.peers[order[0]]

    def reach(self, script: Script, index: int) -> None:
        """Finish the join, and play the script's rounds before round `index`."""
        with setup():
            if len(self.peers) == 1:
                self.peer.announce(1)
            for peer in self.peers.values():
                peer.settle()
            for frames in script.rounds[:index]:
                self.send(frames)
                self.results(len(frames[0]))

    def send(self, frames: Sequence[Bits]) -> None:
        """Write each worker's frame. `frames` is in rank order."""
        for rank, peer in self.peers.items():
            peer.send_frame(frames[rank - 1])

    def await_result(self, peer: ProgramPeer, length: int) -> None:
        """Wait until `peer` has a whole frame of `length` elements. Fail on anything else."""
        due = u32(length)
        self.world.loop.wait(lambda: len(peer.inbox) >= HEADER_BYTES or peer.ended)
        if peer.inbox.startswith(due):
            watching.await_message(self.program, peer)
        if peer.inbox.startswith(due) and peer.decoder.peek():
            return
        self.world.loop.await_idle(until=lambda: peer.ended)
        # A coordinator may write a result's count early, so a count alone is a missing result and
        # not a wrong frame.
        if due.startswith(peer.inbox) or (peer.ended and is_only_a_count(peer.inbox)):
            seen = f"it {watching.what_it_did(self.program, peer)}"
            expected = f"a result of {length:,} elements at {peer.name}"
            ending = self.program.exit()
            if ending and ending.status == 0 and not peer.inbox:
                fail(Check.SUCCESS, "wrong", expected, seen)
            fail(Check.SUCCESS, "error" if peer.ended else "hang", expected, seen)
        size = HEADER_BYTES + 4 * length
        self.fail_on_bytes(Check.FRAME, peer, f"{size:,} bytes that start with {due.hex()}", due)

    def result(self, peer: ProgramPeer, length: int) -> Bits:
        self.await_result(peer, length)
        return take_frame(peer)

    def results(self, length: int) -> Bits:
        """Return the round's result. Fail unless every worker gets the same one."""
        first, *others = self.peers.values()
        result = self.result(first, length)
        for peer in others:
            other = self.result(peer, length)
            if (unequal := differences(result, other, any_nan=True)).size:
                at = int(unequal[0])
                seen = (
                    f"element {at} is {show_element(result, at)} at {first.name},"
                    f" and {show_element(other, at)} at {peer.name}"
                )
                fail(AGREEMENT, "wrong", "the same result at every worker", seen)
        return result

    def fail_on_bytes(self, check: Check, peer: ProgramPeer, expected: str, due: bytes) -> None:
        seen = f"it wrote {watching.record_burst(peer)}"
        if peer.ended:
            seen += ", and closed"
        fail(check, "wrong", f"{expected} at {peer.name}", seen, stream=peer.stream(due))

    def expect_no_result(self, after: str, peers: Sequence[ProgramPeer]) -> None:
        for peer in peers:
            peer.receive()
            if peer.decoder.peek():
                take_frame(peer)
                fail(
                    Check.NO_FRAME, "wrong", f"no result after {after}", f"{peer.name} got a result"
                )

    def expect_giving_up(self, after: str, length: int) -> None:
        """Expect the program to exit with an error, having written at most part of a result."""
        watching.expect_failure(self.program, after)
        self.expect_no_result(after, self.program.peers)
        for peer in self.program.peers:
            if not u32(length).startswith(peer.inbox[:HEADER_BYTES]):
                self.fail_on_bytes(Check.SILENCE, peer, "no bytes after an error", u32(length))


def is_only_a_count(data: bytes | bytearray) -> bool:
    """True if `data` is four bytes that could be the count of a result still to come."""
    return len(data) == HEADER_BYTES and 0 < int.from_bytes(data, "little") <= LONGEST_ROUND


def replay(world: ProgramWorld, script: Script, index: int) -> None:
    """Play correct rounds up to and including round `index`, as the control of a scene."""
    Coordinator(world, script.world_size).reach(script, index + 1)


def split_rank(world: ProgramWorld, script: Script) -> None:
    coordinator = Coordinator(world)
    for index in range(HEADER_BYTES):
        coordinator.peer.write(u32(1)[index : index + 1], f"byte {index} of rank 1")
        coordinator.peer.await_effect(script.patience(0))
    coordinator.send(script.rounds[0])
    coordinator.results(len(script.frame(0)))


def coalesced(world: ProgramWorld, script: Script, *, with_rank: bool) -> None:
    coordinator = Coordinator(world)
    if with_rank:
        frames = [script.frame(0)]
        coordinator.peer.write(u32(1) + frame(frames[0]), "rank 1 and a frame")
    else:
        frames = [script.frame(0), script.frame(1)]
        coordinator.reach(script, 0)
        coordinator.peer.write(b"".join(map(frame, frames)), "two frames")
    for values in frames:
        coordinator.results(len(values))


def wrong_length(world: ProgramWorld, script: Script, change: int, rank: int = 1) -> None:
    coordinator = Coordinator(world, script.world_size)
    coordinator.reach(script, script.first)
    frames, culprit = list(script.rounds[script.first]), coordinator.peers[rank]
    length = len(frames[0])
    frames[rank - 1] = np.resize(frames[rank - 1], length + change)
    coordinator.send(frames)
    culprit.await_effect()
    culprit.half_close()
    coordinator.expect_giving_up(f"a frame of {length + change} elements for {length}", length)


def cut_frame(world: ProgramWorld, script: Script, kept: int) -> None:
    """End the last worker's stream after the bytes `[:kept]` of a frame."""
    coordinator = Coordinator(world, script.world_size)
    coordinator.reach(script, script.first)
    *others, last = coordinator.peers.values()
    *frames, cut = script.rounds[script.first]
    for peer, values in zip(others, frames, strict=True):
        peer.send_frame(values)
    whole = frame(cut)
    last.write(whole[:kept], f"{len(whole[:kept])} of {len(whole)} bytes")
    last.half_close()
    after = f"a stream that ended {len(whole[:kept])} bytes into a frame"
    coordinator.expect_giving_up(after, len(cut))


def bad_rank(world: ProgramWorld, script: Script, rank: int, *, may_go_on: bool) -> None:
    """Announce a `rank` that is out of range, and expect that connection to get no result.

    A valid worker joins afterwards, to show whether the join is still open. The coordinator may
    serve that worker if `may_go_on`, and must otherwise exit with an error.
    """
    coordinator = Coordinator(world)
    stray, values = coordinator.peer, script.frame(0)
    stray.write(u32(rank), f"rank {rank}")
    stray.await_effect()
    stray.send_frame(values)
    stray.await_effect()
    after = f"rank {rank} in a world of 2"
    coordinator.expect_no_result(after, [stray])
    if real := world.join_late(coordinator.program, 1):
        real.announce(1)
        real.settle()
        real.send_frame(values)
        world.loop.wait(lambda: stray.decoder.peek() or real.decoder.peek() or real.ended)
        coordinator.expect_no_result(after, [stray])
        if may_go_on and real.decoder.peek():
            return
    coordinator.expect_giving_up(after, len(values))


def duplicate_rank(world: ProgramWorld, script: Script) -> None:
    """Announce rank 1 twice and the last rank never, and expect no result."""
    size = script.world_size
    coordinator = Coordinator(world, size, range(1, size - 1))
    program = coordinator.program
    coordinator.peers[size - 1] = second = world.join(program, 1)
    second.announce(1)
    second.settle()
    coordinator.send(script.rounds[0])
    second.await_effect()
    world.loop.await_idle(
        script.patience(0),
        until=lambda: program.exit() or any(peer.decoder.peek() for peer in program.peers),
    )
    after = "a join with rank 1 twice and without the last rank"
    coordinator.expect_no_result(after, program.peers)
    # Instead of giving up, the coordinator may drop one duplicate and wait for the last rank.
    if program.exit() or all(peer.ended for peer in program.peers):
        coordinator.expect_giving_up(after, len(script.frame(0)))
