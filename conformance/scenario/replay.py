"""Playing a scenario to a verdict, and again in new processes until it is as short as can be."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from conformance.harness.world import World
from conformance.model.implementation import Implementation
from conformance.model.violation import Violation
from conformance.scenario.player import play
from conformance.scenario.printing import text_of
from conformance.scenario.shrink import is_alike, shrink
from conformance.scenario.steps import Scenario
from conformance.spec.rules import RULES

# How long a search waits for a port that does nothing at all.
_TIMEOUT_FRACTION, _SHORTEST_WAIT_SECONDS = 0.015, 0.07


class _OutOfTimeError(Exception):
    pass


@dataclass(frozen=True)
class Replayer:
    world: World
    shoulds: Collection[str] = tuple(RULES)
    members: Sequence[Implementation] = ()

    def replay(
        self, scenario: Scenario, on_turn: Callable[[], None] = lambda: None
    ) -> Violation | None:
        """In new processes, so that the scenario alone is what shows the failure."""

        def body() -> None:
            play(self.world, scenario, shoulds=self.shoulds, members=self.members, on_turn=on_turn)
            self.world.finish()

        self.world.clear()
        self.world.pool.spares = None
        violation = self.world.attempt(body)
        return violation and replace(violation, scenario=text_of(scenario))

    def reproduce(self, scenario: Scenario, like: Violation) -> Violation | None:
        found = self.replay(scenario)
        return found if found and is_alike(found, like) else None

    def shorten(self, scenario: Scenario, like: Violation, seconds: float) -> Violation | None:
        """The failure of the shortest scenario that is found in this time, if any is shorter."""
        with self.impatient():
            shortest = self._search(scenario, like, seconds)
        # Only a whole timeout shows a hang, and a failure that came once may have been luck.
        return self.reproduce(shortest, like) if shortest else None

    def _search(self, scenario: Scenario, like: Violation, seconds: float) -> Scenario | None:
        deadline = time.monotonic() + seconds

        def check_time() -> None:
            if time.monotonic() > deadline:
                raise _OutOfTimeError

        def fails(candidate: Scenario) -> bool:
            with suppress(_OutOfTimeError):
                found = self.replay(candidate, check_time)
                return found is not None and is_alike(found, like)
            return False

        shortest = shrink(scenario, fails, deadline)
        return None if shortest == scenario else shortest

    @contextmanager
    def impatient(self) -> Iterator[None]:
        """A hang that is found in this block may be only slowness."""
        loop = self.world.loop
        loop.wait_scale = min(max(_TIMEOUT_FRACTION, _SHORTEST_WAIT_SECONDS / loop.timeout), 1)
        try:
            yield
        finally:
            loop.wait_scale = 1
