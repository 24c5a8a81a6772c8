"""Extra runs that look for a failure's cause, such as runs in a deliberately wrong encoding."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from conformance.diagnosis.cause import Diagnosis
from conformance.diagnosis.causes.encodings import TRIED_MISTAKES
from conformance.diagnosis.causes.mistakes import (
    COUNTS,
    RANKS,
    VALUES,
    of_count,
    of_rank,
    of_values,
)
from conformance.harness.program_world import ProgramWorld
from conformance.model.violation import Check, fail
from conformance.spec.arrays import Bits, noise
from conformance.spec.decoder import HEADER_BYTES
from conformance.spec.oracle import frame, u32
from conformance.tools.probe import sums
from conformance.tools.probe.as_coordinator import Coordinator
from conformance.tools.probe.as_worker import start_worker
from conformance.tools.probe.script import Script
from conformance.tools.probe.trials import makes_the_difference, survives

# Waits are shortened by this factor, since most guesses are wrong and a wrong one may hang.
_WAIT_SCALE = 0.1

FrameEncoding = Callable[[Bits], bytes]


def misread_by_worker(world: ProgramWorld, script: Script) -> Diagnosis | None:
    """Return the wrong encoding that a worker expects, if any.

    This is tried only if the worker stopped at its first non-empty result.
    """

    def goes_on(encode: FrameEncoding) -> None:
        worker = start_worker(world)
        length = len(worker.reach(script, script.first))
        world.loop.wait_scale = _WAIT_SCALE
        worker.peer.write(encode(noise(length, 0)))
        worker.go_on("a result")

    right = partial(goes_on, frame)
    if len(script) != script.first + 1 or survives(world, right):
        return None
    for cause, encode in _wrong_encodings():
        if makes_the_difference(world, partial(goes_on, encode), right):
            return cause
    return None


def misread_by_coordinator(world: ProgramWorld, length: int) -> Diagnosis | None:
    """Return the wrong encoding that a coordinator expects, if it answers no correct frame."""

    def answers(announcement: bytes, encode: FrameEncoding) -> None:
        coordinator = Coordinator(world)
        world.loop.wait_scale = _WAIT_SCALE
        coordinator.peer.write(announcement + encode(noise(length, 0)))
        least = HEADER_BYTES + 2 * length
        world.loop.wait(lambda: len(coordinator.peer.inbox) >= least or coordinator.peer.ended)
        if len(coordinator.peer.inbox) < least:
            fail(Check.SUCCESS, "error", "a result", "none came")

    guesses = [(cause, u32(1), encode) for cause, encode in _wrong_encodings()]
    for mistake in _tried(RANKS):
        cause = of_rank(mistake)
        guesses.append((cause, RANKS[mistake](1), frame))
        if mistake in COUNTS:
            guesses.append((cause, RANKS[mistake](1), partial(_with_count, mistake)))
    right = partial(answers, u32(1), frame)
    if survives(world, right):
        return None
    for cause, announcement, encode in guesses:
        if makes_the_difference(world, partial(answers, announcement, encode), right):
            return cause
    return None


def swaps_values(world: ProgramWorld, script: Script) -> bool:
    """True if the coordinator reads or writes its values big-endian. Only a world of 2 can tell."""
    if script.world_size != 2:
        return False
    # A low byte of 5 makes each of these large values tiny when its bytes are reversed.
    large = sums.huge(len(script.frame(script.longest)), 1) & np.uint32(0xFFFFFF00) | np.uint32(5)

    def expect_answer(sent: Bits, *accepted: Bits) -> None:
        result = sums.result_of(world, script, sent[None])
        if not any(np.array_equal(result, values) for values in accepted):
            fail(Check.VALUES, "wrong", "the sent values as the result", "it has other values")

    swapped = large.byteswap()
    writes_swapped = survives(world, partial(expect_answer, large, swapped))
    return writes_swapped or makes_the_difference(
        world, partial(expect_answer, swapped, large, swapped), partial(expect_answer, large, large)
    )


def reacts_to_sums(world: ProgramWorld, script: Script, end: int) -> bool:
    """True if large results before round `end` stop a worker, or change its lengths or scale."""

    def keeps_its_usual_values() -> None:
        worker = start_worker(world)
        values = worker.reach(script, 0)
        for index in range(end):
            worker.peer.send_frame(sums.huge(len(values), index))
            values = worker.expect_frame("a large result")
            if not sums.is_swamped(values).all() or len(values) != len(script.frame(index + 1)):
                fail(Check.VALUES, "wrong", "its usual values", "they have changed")

    return not survives(world, keeps_its_usual_values)


def _wrong_encodings() -> Iterator[tuple[Diagnosis, FrameEncoding]]:
    """Yield a diagnosis and an encoder for each wrong frame encoding that is worth trying."""
    for mistake in _tried(COUNTS):
        yield of_count(mistake), partial(_with_count, mistake)
    wide = "are written as float64"
    yield of_values(wide), lambda values: u32(len(values)) + VALUES[wide](values)


def _tried(mistakes: Iterable[str]) -> list[str]:
    return [mistake for mistake in mistakes if mistake in TRIED_MISTAKES]


def _with_count(mistake: str, values: Bits) -> bytes:
    return COUNTS[mistake](len(values)) + frame(values)[HEADER_BYTES:]
