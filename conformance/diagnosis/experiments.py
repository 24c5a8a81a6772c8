"""Short runs of a fresh process, which answer what the failed case could not."""

import time
from collections.abc import Callable, Hashable
from typing import Any

from conformance.diagnosis.scenario import Scenario, play
from conformance.harness.world import World
from conformance.model.implementation import Implementation
from conformance.model.violation import Violation

# A wrong guess usually hangs, so an adapter that does nothing at all gets only a short wait.
_WAIT_SCALE = 0.1
_SHORTEST_WAIT_SECONDS = 0.3


class OutOfTimeError(Exception):
    pass


class Experiments:
    """For one implementation. Each experiment is run once, and its outcome is kept."""

    def __init__(
        self,
        implementation: Implementation,
        timeout: float,
        alarm: Callable[[], None] = lambda: None,
    ) -> None:
        self.deadline = float("inf")
        self._implementation = implementation
        self._timeout = timeout
        self._alarm = alarm
        self._outcomes: dict[Hashable, Violation | None] = {}

    def play(self, scenario: Scenario, repeat: int = 0) -> Violation | None:
        """A scenario is played afresh for each value of `repeat`."""
        return self.run(scenario.role, play, scenario, repeat=repeat)

    def run(
        self, role: str, experiment: Callable[..., None], *arguments: Any, repeat: int = 0
    ) -> Violation | None:
        key = (role, experiment, arguments, repeat)
        if key not in self._outcomes:
            self._check_deadline()
            with World(self._implementation, role, self._timeout) as world:
                world.loop.wait_scale = max(_WAIT_SCALE, _SHORTEST_WAIT_SECONDS / self._timeout)
                world.loop.alarms += [self._check_deadline, self._alarm]
                self._outcomes[key] = world.attempt(lambda: experiment(world, *arguments))
        return self._outcomes[key]

    def _check_deadline(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTimeError
