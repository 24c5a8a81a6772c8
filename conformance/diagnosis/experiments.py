"""Short runs of the port, which answer what the failed case could not."""

import math
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from conformance.diagnosis.sketch import Sketch
from conformance.harness.world import World
from conformance.model.implementation import Implementation
from conformance.model.violation import Violation, ViolationError
from conformance.scenario.parsing import parse
from conformance.scenario.player import play
from conformance.system.spares import Spares

# A wrong guess usually hangs, so an adapter that does nothing at all gets only a short wait.
_WAIT_SCALE = 0.1
_SHORTEST_WAIT_SECONDS = 0.3


class OutOfTimeError(Exception):
    pass


class _Limit(threading.local):
    deadline = math.inf


class Experiments:
    """For one implementation. Each experiment is run once, whichever threads ask for it."""

    def __init__(
        self,
        implementation: Implementation,
        timeout: float,
        spares: Spares | None = None,
        alarm: Callable[[], None] = lambda: None,
    ) -> None:
        """`alarm` is called often during an experiment, and may raise to end it."""
        self._implementation = implementation
        self._timeout = timeout
        self._spares = spares
        self._alarm = alarm
        self._limit = _Limit()
        self._outcomes: dict[Hashable, Violation | None] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    @contextmanager
    def limited_to(self, seconds: float) -> Iterator[None]:
        """The block ends early if it needs an experiment after this long."""
        self._limit.deadline = time.monotonic() + seconds
        try:
            with suppress(OutOfTimeError):
                yield
        finally:
            self._limit.deadline = math.inf

    def play(self, sketch: Sketch, repeat: int = 0) -> Violation | None:
        """A sketch is played afresh for each value of `repeat`."""
        return self.run(sketch.role, play, sketch.written_out(), repeat=repeat)

    def play_text(self, role: str, text: str) -> Violation | None:
        """Steps in which {port} and {peer} stand for ranks. A world of 2 goes without saying."""
        port, peer = (1, 0) if role == "worker" else (0, 1)
        world = "" if text.lstrip().startswith("world") else "world 2, port is rank {port}\n"
        return self.run(role, play, parse((world + text).format(port=port, peer=peer)))

    def run(
        self, role: str, experiment: Callable[..., None], *arguments: Any, repeat: int = 0
    ) -> Violation | None:
        """Called directly for the experiments that no scenario can be: they break the protocol."""
        key = (role, experiment, arguments, repeat)
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._outcomes:
                self._check_deadline()
                self._outcomes[key] = self._outcome(role, lambda it: experiment(it, *arguments))
        return self._outcomes[key]

    def _outcome(self, role: str, experiment: Callable[[World], None]) -> Violation | None:
        def body() -> None:
            experiment(world)
            # Only a process that has answered `close` can serve again. That is no part of the test.
            if world.pool.spares:
                with suppress(ViolationError):
                    world.finish()

        with World(self._implementation, role, self._timeout) as world:
            world.loop.wait_scale = max(_WAIT_SCALE, _SHORTEST_WAIT_SECONDS / self._timeout)
            world.loop.alarms += [self._check_deadline, self._alarm]
            world.pool.spares = self._spares if self._implementation.reuse else None
            violation = world.attempt(body)
            if violation and world.pool.earlier_cases:
                world.pool.spares = None
                return world.attempt(body)
            return violation

    def _check_deadline(self) -> None:
        if time.monotonic() > self._limit.deadline:
            raise OutOfTimeError
