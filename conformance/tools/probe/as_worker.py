"""The steps of the scenes in which the program is a worker and probe plays its coordinator."""

import time
from collections.abc import Sequence

import numpy as np

from conformance.diagnosis.causes.bursts import misencoded_frame
from conformance.harness.expect import expect_silence, setup, take_frame
from conformance.harness.program_world import Program, ProgramWorld
from conformance.model.errors import NoVerdictError
from conformance.model.events import BytesRead
from conformance.model.violation import Check, Kind, fail
from conformance.spec.arrays import Bits, bits, floats, same
from conformance.spec.decoder import HEADER_BYTES
from conformance.spec.oracle import frame, u32
from conformance.tools.probe import watching
from conformance.tools.probe.script import SLOW_HINT, Script, beyond_rounds
from conformance.tools.probe.trials import TRIALS


class ProbedWorker:
    """A copy of the program that has connected as a worker. Creating this checks its rank."""

    def __init__(
        self, world: ProgramWorld, program: Program, rank: int, length: int | None = None
    ) -> None:
        self.world, self.program, self.length = world, program, length
        (self.peer,) = program.peers
        self.round = 0
        # Whether the latest frame was empty, and whether the stream ended right after that frame.
        self._is_last_frame_empty = self._has_shut_early = False
        self._expect_announcement(rank)

    def next_frame(self) -> Bits | None:
        """Return the worker's next frame, or None if no bytes come.

        Fail unless the worker writes exactly one frame and then waits.
        """
        peer = self.peer
        if self._has_shut_early:
            self._expect_result_taken()
        watching.await_message(self.program, peer)
        if not peer.inbox:
            return None
        self.world.loop.await_idle(until=lambda: peer.is_over)
        self.round += 1
        burst = watching.burst_at(peer)
        if burst.size != peer.decoder.size_of(burst.count):
            self._refuse_burst()
        self._is_last_frame_empty, self._has_shut_early = not burst.count, peer.is_over
        return take_frame(peer)

    def go_on(self, after: str) -> Bits | None:
        """Return the worker's next frame, or None if it exits with status 0. Fail otherwise."""
        if (values := self.next_frame()) is not None:
            return values
        expected = f"its next frame, or exit status 0, after {after}"
        if not (self.peer.is_over or self.program.exit()):
            seen = f"it {watching.what_it_did(self.program, self.peer)}"
            fail(Check.SUCCESS, "hang", expected, seen)
        if (ending := watching.await_ending(self.program, "it hung up")).status:
            fail(Check.SUCCESS, "error", expected, f"it {ending}")
        return None

    def expect_frame(self, after: str) -> Bits:
        if (values := self.go_on(after)) is None:
            fail(Check.SUCCESS, "wrong", f"its next frame after {after}", "it ended instead")
        return values

    def reach(self, script: Script, index: int) -> Bits:
        """Play the rounds before round `index`, and return the result that is due in that round."""
        with setup():
            result = result_for(self.expect_frame("its rank"), script, 0)
            for played in range(1, index + 1):
                self.peer.send_frame(result)
                result = result_for(self.expect_frame("a right result"), script, played)
        return result

    def _expect_result_taken(self) -> None:
        """Check that a worker which ended its stream after a frame still reads the result.

        A half-close is legal. A full close shows as a reset once the result is written.
        """
        self.peer.flush()
        self.world.loop.await_idle()
        if not self.peer.was_reset():
            return
        if self.round > 1 and self._is_last_frame_empty:
            self.peer.inbox[:0] = u32(0)
            self._fail_on_bytes(Check.SILENCE, "no more bytes after the last round")
        what = "as a worker it sends a frame, and closes without reading the result"
        raise beyond_rounds(what, self.world.log())

    def _expect_announcement(self, rank: int) -> None:
        peer = self.peer
        watching.await_message(self.program, peer)
        if not peer.inbox:
            seen = f"it {watching.what_it_did(self.program, peer)}"
            fail(Check.CONNECTION, "hang", "its rank, once it had connected", seen)
        if peer.decoder.header != rank or not (message := peer.decoder.peek()):
            self.world.loop.await_idle(until=lambda: peer.is_over)
            burst = watching.record_burst(peer)
            expected = f"{u32(rank).hex()} (rank {rank}) as its first bytes"
            stream = peer.stream(u32(rank))
            fail(Check.ANNOUNCEMENT, "wrong", expected, f"it wrote {burst}", stream=stream)
        peer.recorder.add(BytesRead(peer.name, message.raw, HEADER_BYTES, f"rank {rank}"))
        peer.decoder.advance(message)

    def _refuse_burst(self) -> None:
        """Raise the error that best describes bytes which are not exactly one frame."""
        peer = self.peer
        burst, lengths = watching.burst_at(peer), watching.frame_lengths(peer.inbox)
        if self.round == 1 and not burst.count and burst.size > HEADER_BYTES:
            # Four zeros after the rank are the upper half of an 8-byte rank, not an empty frame.
            peer.inbox[:0] = u32(1)
            self._fail_on_bytes(Check.ANNOUNCEMENT, "four bytes as its rank", u32(1))
        if lengths and (all(lengths) or not misencoded_frame(burst, self.length)):
            what = "as a worker it sends several frames without waiting for a result"
            raise beyond_rounds(what, self.world.log())
        size = peer.decoder.size_of(burst.count)
        is_goodbye = peer.is_over and self.round > 1 and burst.size <= 2 * HEADER_BYTES
        if burst.size < size and not is_goodbye:
            self._fail_on_bytes(Check.FRAME, f"{size:,} bytes, as its count is {burst.count:,}")
        self._fail_on_bytes(Check.SILENCE, "whole frames, one for each round")

    def _fail_on_bytes(self, check: Check, expected: str, due: bytes = b"") -> None:
        burst = watching.record_burst(self.peer)
        seen = f"it wrote {burst} in round {self.round}"
        if self.peer.is_over:
            seen += ", and closed"
        fail(check, "wrong", expected, seen, stream=self.peer.stream(due))


def start_workers(world: ProgramWorld, ranks: Sequence[int], size: int) -> list[ProbedWorker]:
    with setup():
        programs = world.start_as_workers(ranks, size)
    return [
        ProbedWorker(world, program, rank) for program, rank in zip(programs, ranks, strict=True)
    ]


def start_worker(world: ProgramWorld, rank: int = 1, size: int = 2) -> ProbedWorker:
    return start_workers(world, [rank], size)[0]


def result_for(values: Bits, script: Script, index: int) -> Bits:
    """Return the result to send: the script's if the worker checks sums, else twice `values`."""
    if script.checks_sums and index < len(script) and len(script.results[index]) == len(values):
        return script.results[index]
    with np.errstate(all="ignore"):
        return bits(floats(values) * 2)


def plain_run(
    world: ProgramWorld,
    script: Script,
    real_script: Script,
    length: int | None,
    *,
    to_the_end: bool,
) -> None:
    """Run the program as a worker with correct results, and record its rounds in `script`.

    `real_script` is empty, or holds the results of a real world for a worker that checks its sums.
    With `to_the_end`, the run continues for a while after `script` is full.
    """
    worker = ProbedWorker(world, world.start_as_workers([1], 2)[0], 1, length)
    values = worker.next_frame()
    if values is None:
        raise _no_round(worker)
    world.expect_no_connection("only one connection from a worker")
    if length not in (None, len(values)):
        cause = f"--length is {length}, but the program's first round has {len(values)}"
        raise NoVerdictError(cause, "omit --length: probe learns the lengths from the worker")
    start = time.monotonic()
    while values is not None:
        result = result_for(values, real_script, script.played)
        script.add([values], result, time.monotonic() - start)
        is_out_of_results = script.played == len(real_script) and real_script.is_full
        if is_out_of_results or script.is_long_enough(world.loop.timeout if to_the_end else 0):
            return
        start = time.monotonic()
        worker.peer.send_frame(result)
        values = worker.go_on(f"a right result in round {worker.round}")
    world.expect_no_connection("only one connection from a worker")
    script.has_ended = script.ends_by_itself = True


def _no_round(worker: ProbedWorker) -> NoVerdictError:
    what = watching.what_it_did(worker.program, worker.peer)
    if worker.peer.is_over or worker.program.exit():
        cause = f"the program did no round: as a worker it joined, and then {what}"
        return NoVerdictError(cause, "probe needs at least one all-reduce", worker.world.log())
    what = f"as a worker it joined and then {what}, as if it waited for a frame"
    return beyond_rounds(what, worker.world.log(), SLOW_HINT)


def replay(world: ProgramWorld, script: Script, index: int, seconds: float = 0) -> Bits | None:
    """Play up to round `index`, and send its result whole after `seconds`, as a scene's control.

    Return the worker's next frame, or None if it has finished.
    """
    worker = start_worker(world)
    result = worker.reach(script, index)
    world.loop.pause(seconds)
    worker.peer.send_frame(result)
    return _what_follows(worker, script, index, "a right result")


def split_result(world: ProgramWorld, script: Script) -> None:
    """Send a result in pieces, and check that the worker's next frame is the usual one."""
    index = script.longest
    values, seconds = _after_pieces(world, script)
    if values is None or index + 1 == len(script) or same(values, script.frame(index + 1)):
        return
    # A misread result shows only in the worker's next frame, and only if that frame is the same in
    # every run. The values may depend on the time, so the control waits at least as long as the
    # pieces took.
    events, usual = list(world.recorder.events), script.frame(index + 1)
    for _ in range(TRIALS):
        world.clear()
        with setup():
            whole = replay(world, script, index, 2 * seconds)
        world.clear()
        if whole is None or not same(whole, usual):
            return
        values, seconds = _after_pieces(world, script)
        if values is None or same(values, usual):
            return
    world.recorder.clear()
    world.recorder.events.extend(events)
    seen = "its values differ from those that it sends when the result comes whole"
    fail(Check.VALUES, "wrong", "its usual next frame after a result that came in pieces", seen)


def coalesced_results(world: ProgramWorld, script: Script, *, is_control: bool = False) -> None:
    """Send the first two results in one write, before the worker has sent its second frame.

    The control sends each result after its frame.
    """
    worker = start_worker(world)
    peer, first, second = worker.peer, frame(worker.reach(script, 0)), frame(script.results[1])
    if is_control:
        peer.write(first, "a result")
    else:
        peer.write(first + second, "two results")
    after = "two results in one write"
    for index in range(1, min(len(script), 3)):
        watching.await_message(worker.program, peer)
        if not peer.decoder.peek():
            has_finished = peer.is_over and not peer.inbox and worker.go_on(after) is None
            seen = f"it {watching.what_it_did(worker.program, peer)}"
            kind: Kind = "wrong" if has_finished else "hang"
            fail(Check.SUCCESS, kind, f"a frame after each of {after}", seen)
        length = len(take_frame(peer))
        if index == 1 and length != len(script.results[1]):
            fail(Check.SUCCESS, "wrong", "its usual second round", f"it has {length} elements")
        if is_control and index == 1:
            peer.write(second, None)
    if len(script) == 2:
        worker.go_on(after)


def wrong_length(world: ProgramWorld, script: Script, change: int) -> None:
    worker = start_worker(world)
    right = worker.reach(script, script.first)
    # The length may vary between runs and be 0 in this one, so `change` could take it below 0.
    length = abs(len(right) + change)
    worker.peer.send_frame(np.resize(right, length))
    worker.peer.await_effect()
    _expect_giving_up(worker, f"a result of {length} elements for {len(right)}")


def cut_result(world: ProgramWorld, script: Script, kept: int) -> None:
    """End the stream after the bytes `[:kept]` of a result, but always before its last byte."""
    worker = start_worker(world)
    whole = frame(worker.reach(script, script.first))
    part = whole[:-1][:kept] if kept >= 0 else whole[:kept]
    worker.peer.write(part, f"{len(part)} of {len(whole)} bytes")
    _expect_giving_up(worker, f"a stream that ended {len(part)} bytes into a result")


def _expect_giving_up(worker: ProbedWorker, after: str) -> None:
    peer = worker.peer
    peer.half_close()
    watching.expect_failure(worker.program, after)
    if peer.decoder.peek():
        take_frame(peer)
        fail(Check.NO_FRAME, "wrong", f"an error after {after}", "it wrote another frame")
    expect_silence(peer)


def _after_pieces(world: ProgramWorld, script: Script) -> tuple[Bits | None, float]:
    """Send a result in pieces. Return the worker's next frame and the seconds the pieces took."""
    worker, index = start_worker(world), script.longest
    data, peer = frame(worker.reach(script, index)), worker.peer
    start = time.monotonic()
    # A round is timed from the sending of the previous result, so a sleep before the worker reads
    # this result counts towards the next round.
    patience = script.patience(min(index + 1, len(script) - 1))
    for written in watching.write_in_pieces(peer, data, patience):
        peer.receive()
        if peer.inbox or worker.program.exit():
            watching.record_burst(peer)
            did = "went on" if peer.inbox else watching.what_it_did(worker.program, peer)
            expected = f"it to wait for the rest after {written} of {len(data)} bytes"
            fail(Check.WAITING, "wrong" if peer.inbox else "error", expected, f"it {did}")
    seconds = time.monotonic() - start
    return _what_follows(worker, script, index, "a result that came in pieces"), seconds


def _what_follows(worker: ProbedWorker, script: Script, index: int, after: str) -> Bits | None:
    """Return the worker's frame after round `index`.

    After the script's last round the worker may exit instead, and the result is then None.
    """
    return worker.go_on(after) if index + 1 == len(script) else worker.expect_frame(after)
