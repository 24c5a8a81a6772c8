"""A real world: the coordinator's plain run, in which the workers are copies of the program too.

probe sits between the ranks and forwards each frame. Every sum is therefore a true one, and a
correct program has no reason to fail. The program decides the lengths and the number of rounds.
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from conformance.diagnosis.causes.bursts import misencoded_frame
from conformance.harness.program_peer import ProgramPeer
from conformance.harness.program_world import ProgramWorld
from conformance.model.errors import NoVerdictError
from conformance.model.violation import Check, ViolationError, fail
from conformance.spec.arrays import Bits, bits, floats, noise
from conformance.spec.decoder import HEADER_BYTES
from conformance.spec.oracle import u32
from conformance.tools.probe import watching
from conformance.tools.probe.as_coordinator import Coordinator, is_only_a_count
from conformance.tools.probe.as_worker import ProbedWorker, start_workers
from conformance.tools.probe.scenes import BETWEEN_ROUNDS, Scene
from conformance.tools.probe.script import DECODE_HINT, Script, beyond_rounds
from conformance.tools.probe.sums import WILD_HINT, is_swamped

EXIT_HINT = f"probe needs a program that exits with status 0 when all goes well; {DECODE_HINT}"


class RealWorld:
    """Plays a real world. If `length` is given, scripted workers stand in for the program's own."""

    def __init__(self, world: ProgramWorld, size: int, length: int | None) -> None:
        self._world, self._size, self._length = world, size, length
        self.script = Script()
        # The length of the latest round, and the role to blame if a violation is raised now.
        self.length, self.role = length or 0, "coordinator"
        # Whether the coordinator ended by itself at the same point as a worker. If so, that worker
        # did not stop early.
        self.has_ended_together = False

    def play(self) -> None:
        self.script, self.role, self.has_ended_together = Script(), "worker", False
        self._workers: list[ProbedWorker] = []
        if self._length is None:
            self._workers = start_workers(self._world, range(1, self._size), self._size)
            self._world.move_to_new_port()
        self.role = "coordinator"
        self._coordinator = Coordinator(self._world, self._size)
        self._start = time.monotonic()
        self._coordinator.reach(self.script, 0)
        self._world.loop.await_idle()
        # Only the world of 2 continues past a full script to wait for the program's end.
        timeout = self._world.loop.timeout if self._size == 2 else 0
        while not self.script.is_long_enough(timeout):
            frames = self._next_frames()
            if not frames or not self._round(frames):
                self.script.has_ended = True
                return

    def _next_frames(self) -> Sequence[Bits]:
        """Return each worker's next frame, or an empty list once a worker has finished."""
        if self._length is not None:
            return [_negligible(self._length)] * (self._size - 1)
        self.role = "worker"
        try:
            frames = [worker.go_on(self._so_far) for worker in self._workers]
        except ViolationError as error:
            if error.violation.kind == "error":
                self._compare_endings()
            raise
        self.role = "coordinator"
        sent = [values for values in frames if values is not None]
        if len(sent) == len(frames):
            return sent
        self._expect_good_end()
        return []

    def _round(self, frames: Sequence[Bits]) -> bool:
        """Forward one round. Return False if the coordinator finished instead of answering."""
        coordinator, self.length = self._coordinator, len(frames[0])
        early = [peer for peer in coordinator.peers.values() if self._has_written_early(peer)]
        coordinator.send(frames)
        for peer in early:
            self._expect_refusal(peer)
        try:
            for rank, peer in coordinator.peers.items():
                self._await_result(rank, peer)
        except ViolationError as error:
            if error.violation.check is Check.SUCCESS and self._has_finished():
                return False
            raise
        result = coordinator.results(self.length)
        if self.script.is_full and not is_swamped(result).all():
            cause = f"the result of round {self.script.played + 1} is huge, or not finite"
            raise NoVerdictError(cause, WILD_HINT, self._world.log())
        self.script.add(frames, result, time.monotonic() - self._start)
        self._start = time.monotonic()
        for worker in self._workers:
            worker.peer.send_frame(result)
        return True

    @property
    def _so_far(self) -> str:
        return f"round {self.script.played}" if self.script else "the join"

    def _has_written_early(self, peer: ProgramPeer) -> bool:
        """True if the coordinator wrote a count before the round, and it is not the round's length.

        Fail on early bytes that cannot be a count.
        """
        peer.receive()
        if not peer.inbox or (self.length and u32(self.length).startswith(peer.inbox)):
            return False
        if peer.ended or not is_only_a_count(peer.inbox):
            self._fail_on_early_bytes(peer)
        return True

    def _expect_refusal(self, peer: ProgramPeer) -> None:
        """Fail if the coordinator answers the round although its early count was another length.

        A coordinator that really expected that length would refuse the frames. So the four bytes
        were not a count.
        """
        self._world.loop.wait(lambda: len(peer.inbox) > HEADER_BYTES or peer.ended)
        if len(peer.inbox) > HEADER_BYTES:
            del peer.inbox[HEADER_BYTES:]
            self._fail_on_early_bytes(peer)

    def _fail_on_early_bytes(self, peer: ProgramPeer) -> None:
        if watching.frame_lengths(peer.inbox) and not (self._workers or peer.ended):
            what = "as the coordinator it sends a frame that no worker has asked for"
            raise beyond_rounds(what, self._world.log())
        if self.script:
            self._coordinator.fail_on_bytes(Check.SILENCE, peer, "one frame as each result", b"")
        self._coordinator.fail_on_bytes(Check.WAITING, peer, "nothing before the first frame", b"")

    def _await_result(self, rank: int, peer: ProgramPeer) -> None:
        """Wait until the result at `peer` is whole, and the coordinator has stopped writing."""
        coordinator, loop = self._coordinator, self._world.loop
        # The count is checked first, since a wrong one may promise values that never come.
        loop.wait(lambda: len(peer.inbox) >= HEADER_BYTES or peer.ended)
        if peer.decoder.header not in (None, self.length):
            loop.await_idle(until=lambda: peer.ended)
            self._reject_other_lengths(rank, peer)
        if not (peer.inbox or peer.ended):
            seen = f"it {watching.what_it_did(coordinator.program, peer)}"
            fail(Check.SUCCESS, "hang", f"a result after {self._so_far}", seen)
        coordinator.await_result(peer, self.length)
        loop.await_idle(until=lambda: peer.ended)
        is_longer = len(peer.inbox) > peer.decoder.size_of(self.length)
        if is_longer and misencoded_frame(watching.burst_at(peer), self.length):
            due = u32(self.length)
            coordinator.fail_on_bytes(Check.SILENCE, peer, "one frame as the result", due)

    def _reject_other_lengths(self, rank: int, peer: ProgramPeer) -> None:
        """Raise if the coordinator answered with whole frames of another length.

        They are forwarded to the worker, and are a violation if it fails on them. Otherwise the
        program may be using `send` or `broadcast`, and there is no verdict.
        """
        lengths = watching.frame_lengths(peer.inbox)
        is_misencoded = not all(lengths) and misencoded_frame(watching.burst_at(peer), self.length)
        if not lengths or is_misencoded:
            return
        if self._workers:
            worker = self._workers[rank - 1]
            worker.peer.write(bytes(peer.inbox), None)
            ending = worker.program.await_exit(unless=lambda: worker.peer.inbox)
            if ending and ending.status:
                watching.record_burst(peer)
                expected = f"a result of {self.length:,} elements after {self._so_far}"
                fail(Check.FRAME, "wrong", expected, f"it has {lengths[0]:,}, and its worker fails")
        what = f"as the coordinator it answers {self.length} elements with {lengths[0]}"
        raise beyond_rounds(what, self._world.log())

    def _has_finished(self) -> bool:
        """True if the coordinator gave no result because it has exited with status 0.

        Fail unless its workers then exit with status 0 too.
        """
        program = self._coordinator.program
        if not (self.script and self._has_left()):
            return False
        if watching.await_ending(program, "it hung up").status:
            return False
        self._expect_no_more_bytes(may_have_begun=False)
        for worker in self._workers:
            self._world.loop.await_idle(self.script.patience(-1), until=worker.program.exit)
            if worker.program.exit() and worker.peer.is_over:
                what = "a worker's last frame gets no result, and the worker needs none"
                raise beyond_rounds(what, self._world.log())
            worker.peer.half_close()
        for worker in self._workers:
            if (ending := watching.await_ending(worker.program, "its coordinator left")).status:
                expected = f"a result after {self._so_far}, or workers that need none"
                seen = f"it {program.exit()}, and then {worker.program.name} {ending}"
                fail(Check.SUCCESS, "error", expected, seen)
        self.script.ends_by_itself, self.script.ends_by_closing = True, bool(self._workers)
        return True

    def _expect_good_end(self) -> None:
        """Expect the coordinator to exit with status 0, now that a worker has done so.

        The connections are half-closed first, since a coordinator may serve until its workers
        leave.
        """
        self.script.ends_by_itself = self.has_ended_together = self._sees_coordinator_leave()
        for peer in self._coordinator.peers.values():
            peer.half_close()
        ending = watching.await_ending(self._coordinator.program, "its workers had finished")
        if ending.status:
            after = "its last round" if self.script.ends_by_itself else self._so_far
            expected = f"exit status 0 after {after}, as from its workers"
            fail(Check.SUCCESS, "error", expected, f"it {ending}")
        self._expect_no_more_bytes(may_have_begun=not self.script.ends_by_itself)

    def _compare_endings(self) -> None:
        """After a worker's failure, raise NoVerdictError if the coordinator fails by itself too.

        When all ranks fail together, the program has probably chosen to.
        """
        if not self._sees_coordinator_leave():
            return
        ending = watching.await_ending(self._coordinator.program, "it hung up")
        if ending.status:
            cause = f"every rank fails after {self._so_far} of a real world: rank 0 {ending}"
            raise NoVerdictError(cause, EXIT_HINT, self._world.log())
        self.has_ended_together = True

    def _sees_coordinator_leave(self) -> bool:
        patience = self.script.patience(-1) if self.script else 0
        return self._world.loop.await_idle(patience, until=self._has_left)

    def _has_left(self) -> bool:
        program = self._coordinator.program
        return bool(program.exit() or any(peer.ended for peer in program.peers))

    def _expect_no_more_bytes(self, *, may_have_begun: bool) -> None:
        """Fail on bytes after the last round. With `may_have_begun`, allow one more count.

        A coordinator that serves until its workers leave may have begun the next result.
        """
        for peer in self._coordinator.peers.values():
            if peer.inbox and not (may_have_begun and is_only_a_count(peer.inbox)):
                expected = "no more bytes after the last round"
                self._coordinator.fail_on_bytes(Check.SILENCE, peer, expected, b"")


def allowing_for_closes(scenes: Iterable[Scene]) -> Iterator[Scene]:
    """Yield the scenes, but give the one that closes between rounds a real world as its control.

    If the program's own ranks sometimes leave between rounds, it may take such a close for the
    normal end, and exit with status 0.
    """
    for scene in scenes:
        if scene.variant == BETWEEN_ROUNDS:
            yield replace(scene, control=_end_together, is_optional=True, may_have_stopped=True)
        else:
            yield scene


def _end_together(world: ProgramWorld) -> None:
    """Play a real world, and fail if one rank leaves before the others."""
    real = RealWorld(world, 2, None)
    real.play()
    if real.script.has_ended and not real.has_ended_together:
        fail(Check.SUCCESS, "wrong", "all ranks to end after the same round", "one left first")


def _negligible(length: int) -> Bits:
    """Return values too small to disturb a program. Zeros would also read as empty frames."""
    return bits(floats(noise(length, 0)) * np.float32(2.0**-70))
