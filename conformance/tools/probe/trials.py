"""Repeats scenes, to tell a fault from a program that varies from run to run.

A correct program may stop early, change its lengths or hold huge values, by chance or by the clock.
So a failure counts only if it repeats, while the scene's control passes just as often. A *stop* is
a failure in which the program only exited with status 0, as one with fewer rounds would.
"""

from collections.abc import Callable
from dataclasses import dataclass

from conformance.harness.program_world import ProgramWorld
from conformance.model.errors import NoVerdictError
from conformance.model.violation import Check, Violation

# A chance failure is mistaken for a fault only if the scene fails and its control passes in every
# trial. Whatever the failure's probability, that happens at most once in 4^TRIALS times.
TRIALS = 6
# A hang is repeated less often, since each one costs a timeout.
_TRIALS_OF_A_HANG = 2
_MOST_STOPS, _MOST_TRIALS = TRIALS + 2, 4 * TRIALS

Play = Callable[[], Violation | None]
Test = Callable[[Violation], bool]


@dataclass(frozen=True)
class Unsettled:
    """A failure that chance, or something other than the scene's subject, may have caused."""

    violation: Violation


def settle(
    play: Play, control: Play, *, is_certain: Test, is_stop: Test
) -> Violation | Unsettled | None:
    """Play a scene and its control in turns, until the outcome is clear or the trials run out.

    Return None for a pass, the violation for a confirmed failure, and otherwise `Unsettled`. A
    violation that `is_certain` needs no repeating.
    """
    failures: list[Violation] = []
    non_stops: list[Violation] = []
    controls_passed, is_steady = 0, True
    # A program that only stops early gets fewer trials than one that has failed in another way.
    while len(failures) < (_MOST_TRIALS if non_stops else _MOST_STOPS):
        violation = play()
        if violation is None:
            # A pass excuses earlier stops, but not other failures.
            return Unsettled(non_stops[0]) if non_stops else None
        if is_certain(violation):
            return violation
        failures.append(violation)
        if not is_stop(violation):
            non_stops.append(violation)
        obstacle = violation if violation.in_setup else control()
        if obstacle and not is_stop(obstacle):
            return obstacle if is_certain(obstacle) else Unsettled(obstacle)
        if obstacle is None:
            controls_passed += 1
        else:
            is_steady = False
        # Stops count as a fault only if the control has never stopped.
        counted = non_stops or (failures if is_steady else [])
        if counted and min(len(counted), controls_passed) >= _trials_of(counted[0]):
            return counted[0]
    return Unsettled((non_stops or failures)[0])


def survives(world: ProgramWorld, body: Callable[[], object]) -> bool:
    """True if `body` runs with no violation and no doubt. Any shortened waits are reset."""
    try:
        return world.attempt(body) is None
    except NoVerdictError:
        return False
    finally:
        world.loop.wait_scale = 1


def makes_the_difference(
    world: ProgramWorld, works: Callable[[], object], fails: Callable[[], object]
) -> bool:
    """True if, in every trial, `works` passes and `fails` does not."""
    return all(survives(world, works) and not survives(world, fails) for _ in range(TRIALS))


def _trials_of(violation: Violation) -> int:
    if violation.kind != "hang":
        return TRIALS
    # One hang at the end is enough, since that wait has lasted several timeouts already.
    return 1 if violation.check is Check.END else _TRIALS_OF_A_HANG
