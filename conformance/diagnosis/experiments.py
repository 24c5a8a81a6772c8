"""Runs experiments: short runs of the port that test a guess about a failure."""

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

# A wrong guess usually makes the port hang, so an idle adapter gets only this share of the timeout.
_WAIT_SCALE = 0.1
_SHORTEST_WAIT_SECONDS = 0.3


class OutOfTimeError(Exception):
    """An experiment was needed, or still running, when the time of `limited_to` was up."""


class _ThreadDeadline(threading.local):
    deadline = math.inf


class Experiments:
    """Runs experiments on one implementation, and caches their outcomes across threads.

    An outcome is the experiment's violation, or None if the experiment passed.
    """

    def __init__(
        self,
        implementation: Implementation,
        timeout: float,
        spares: Spares | None = None,
        alarm: Callable[[], None] = lambda: None,
    ) -> None:
        """`alarm` is called often during an experiment, and may raise to end the experiment."""
        self._implementation = implementation
        self._timeout = timeout
        self._spares = spares
        self._alarm = alarm
        self._limit = _ThreadDeadline()
        self._outcomes: dict[Hashable, Violation | None] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    @contextmanager
    def limited_to(self, seconds: float) -> Iterator[None]:
        """End the block silently if an experiment would start, or still runs, after `seconds`."""
        self._limit.deadline = time.monotonic() + seconds
        try:
            with suppress(OutOfTimeError):
                yield
        finally:
            self._limit.deadline = math.inf

    def play(self, sketch: Sketch, repeat: int = 0) -> Violation | None:
        """Play a sketch. Pass a new value of `repeat` to get a new run, not the cached one."""
        return self.run(sketch.role, play, sketch.written_out(), repeat=repeat)

    def play_text(self, role: str, text: str) -> Violation | None:
        """Play scenario text in which {port} and {peer} stand for the ranks in a world of 2.

        The text gets a `world` line for that world, unless it starts with its own.
        """
        port, peer = (1, 0) if role == "worker" else (0, 1)
        world = "" if text.lstrip().startswith("world") else "world 2, port is rank {port}\n"
        return self.run(role, play, parse((world + text).format(port=port, peer=peer)))

    def run(
        self, role: str, experiment: Callable[..., None], *arguments: Any, repeat: int = 0
    ) -> Violation | None:
        """Run `experiment(world, *arguments)`, unless its outcome is cached.

        Call this directly only for what a scenario cannot express, such as breaking the protocol.
        """
        key = (role, experiment, arguments, repeat)
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._outcomes:
                self._check_deadline()
                self._outcomes[key] = self._outcome(role, experiment, *arguments)
        return self._outcomes[key]

    def _outcome(
        self, role: str, experiment: Callable[..., None], *arguments: Any
    ) -> Violation | None:
        def body() -> None:
            experiment(world, *arguments)
            # A process can be reused only after it has answered `close`. A failure to close does
            # not count against the experiment.
            if world.pool.spares:
                with suppress(ViolationError):
                    world.finish()

        with World(self._implementation, role, self._timeout) as world:
            world.loop.wait_scale = max(_WAIT_SCALE, _SHORTEST_WAIT_SECONDS / self._timeout)
            world.loop.alarms += [self._check_deadline, self._alarm]
            world.pool.spares = self._spares if self._implementation.reuse else None
            violation = world.attempt(body)
            # An earlier use of the process may be to blame, so repeat a failure in new processes.
            if violation and world.pool.earlier_cases:
                world.pool.spares = None
                return world.attempt(body)
            return violation

    def _check_deadline(self) -> None:
        if time.monotonic() > self._limit.deadline:
            raise OutOfTimeError
