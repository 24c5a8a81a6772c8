"""Replays a scenario in new processes, and searches for a shorter one that fails alike."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

from conformance.harness.world import World
from conformance.model.implementation import Implementation
from conformance.model.violation import Violation
from conformance.scenario.player import play
from conformance.scenario.printing import text_of
from conformance.scenario.shrink import is_alike, shrink
from conformance.scenario.steps import Scenario
from conformance.spec.rules import RULES

# A search waits this fraction of the timeout for a port that does nothing, but at least this long.
_TIMEOUT_FRACTION, _SHORTEST_WAIT_SECONDS = 0.015, 0.07


class _OutOfTimeError(Exception):
    pass


@dataclass(frozen=True)
class Replayer:
    """Replays scenarios in one `World`. `shoulds` and `members` are passed on to `play`."""

    world: World
    shoulds: Collection[str] = tuple(RULES)
    members: Sequence[Implementation] = ()

    def replay(
        self, scenario: Scenario, on_turn: Callable[[], None] = lambda: None
    ) -> Violation | None:
        """Play the scenario in new processes, so that only the scenario can cause a failure."""
        body = partial(
            play,
            self.world,
            scenario,
            shoulds=self.shoulds,
            members=self.members,
            on_turn=on_turn,
            then_finish=True,
        )
        self.world.clear()
        self.world.pool.spares = None
        violation = self.world.attempt(body)
        return replace(violation, scenario=text_of(scenario)) if violation else None

    def reproduce(self, scenario: Scenario, like: Violation) -> Violation | None:
        """Replay the scenario, and return its violation if that resembles `like`."""
        found = self.replay(scenario)
        return found if found and is_alike(found, like) else None

    def shorten(self, scenario: Scenario, like: Violation, seconds: float) -> Violation | None:
        """Search for a shorter scenario for `seconds`. Return its violation, if one is found."""
        deadline = time.monotonic() + seconds

        def check_time() -> None:
            if time.monotonic() > deadline:
                raise _OutOfTimeError

        def fails(candidate: Scenario) -> bool:
            with suppress(_OutOfTimeError):
                found = self.replay(candidate, check_time)
                return found is not None and is_alike(found, like)
            return False

        with self.impatient():
            shortest = shrink(scenario, fails, deadline)
        # Only a whole timeout proves a hang, and a failure that came once may have been chance.
        return None if shortest == scenario else self.reproduce(shortest, like)

    @contextmanager
    def impatient(self) -> Iterator[None]:
        """Shorten the timeouts in the block. A hang that is found there may be only slowness."""
        loop = self.world.loop
        loop.wait_scale = min(max(_TIMEOUT_FRACTION, _SHORTEST_WAIT_SECONDS / loop.timeout), 1)
        try:
            yield
        finally:
            loop.wait_scale = 1
