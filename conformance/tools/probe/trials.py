"""Telling a fault from a program that does not do the same in every run.

A right program may stop early, change its lengths or hold wild values, by chance or by the clock.
So a failure counts only if it comes again and again, while a control passes just as often. The
control takes the same steps, without the one thing that the scene tests.
"""

from collections.abc import Callable
from dataclasses import dataclass

from conformance.harness.program_world import ProgramWorld
from conformance.model.errors import NoVerdictError
from conformance.model.violation import Check, Violation

# Whatever the odds of a chance failure, it passes for a fault less than once in 4^TRIALS times.
TRIALS = 6
# Each hang costs a timeout.
_TRIALS_OF_A_HANG = 2
_MOST_STOPS, _MOST_TRIALS = TRIALS + 2, 4 * TRIALS

Play = Callable[[], Violation | None]
Test = Callable[[Violation], bool]


@dataclass(frozen=True)
class Unsettled:
    """A failure that may not be the fault of what the scene tests."""

    violation: Violation


def settle(
    play: Play, control: Play, *, is_certain: Test, is_stop: Test
) -> Violation | Unsettled | None:
    """Play a scene until it passes, or its failure is confirmed, or neither can be expected.

    `is_stop` says whether the program did only what one with fewer rounds would do.
    """
    failures: list[Violation] = []
    telling: list[Violation] = []
    controls_passed, is_steady = 0, True
    # A program that keeps stopping early is given fewer turns than one that has shown a fault.
    while len(failures) < (_MOST_TRIALS if telling else _MOST_STOPS):
        violation = play()
        if violation is None:
            # A stop is forgiven, since it is not wrong. Any other failure was still seen.
            return Unsettled(telling[0]) if telling else None
        if is_certain(violation):
            return violation
        failures.append(violation)
        if not is_stop(violation):
            telling.append(violation)
        obstacle = violation if violation.in_setup else control()
        if obstacle and not is_stop(obstacle):
            return obstacle if is_certain(obstacle) else Unsettled(obstacle)
        controls_passed += obstacle is None
        is_steady &= obstacle is None
        # A stop is a fault only in a program that never stops by itself.
        counted = telling or (failures if is_steady else [])
        if counted and min(len(counted), controls_passed) >= _trials_of(counted[0]):
            return counted[0]
    return Unsettled((telling or failures)[0])


def survives(world: ProgramWorld, body: Callable[[], object]) -> bool:
    try:
        return world.attempt(body) is None
    except NoVerdictError:
        return False
    finally:
        world.loop.wait_scale = 1


def makes_the_difference(
    world: ProgramWorld, works: Callable[[], object], fails: Callable[[], object]
) -> bool:
    """Whether the first always passes and the second never does."""
    return all(survives(world, works) and not survives(world, fails) for _ in range(TRIALS))


def _trials_of(violation: Violation) -> int:
    if violation.kind != "hang":
        return TRIALS
    # A wait for the program to end has lasted several timeouts already.
    return 1 if violation.check is Check.END else _TRIALS_OF_A_HANG
