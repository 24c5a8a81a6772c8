"""Runs a generated case: tries examples until one fails, and shrinks that one in bounded time."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from conformance.harness.world import World
from conformance.model.errors import NotRepeatableError
from conformance.model.violation import Violation, ViolationError

if TYPE_CHECKING:
    from conformance.harness.generation import Draw

_THOROUGH_FACTOR = 25
_SHRINK_TIMEOUT_FRACTION = 0.02
# Only one thread may run Hypothesis, since its folder and the warning filters are process-wide.
_generating = threading.Lock()


class _StopShrinking(BaseException):
    """Stops Hypothesis, which would treat an ordinary `Exception` as a failure to shrink."""


class Search:
    """The seed and limits of a generated case. Its examples share processes until one fails."""

    draw: "Draw"

    def __init__(self, world: World, seed: int, shrink_seconds: float) -> None:
        self.world = world
        self.seed = seed
        self.factor = _THOROUGH_FACTOR if world.thorough else 1
        self.shrink_seconds = shrink_seconds
        self._notes: list[str] = []
        self._smallest: Violation | None = None
        self._shrink_until = math.inf

    def note(self, text: str) -> None:
        """Add to the description of the current example."""
        self._notes.append(text)

    def run(self, check: Callable[[], None], examples: int) -> None:
        """Call `check` once for each example. It takes its values from `self.draw`."""
        # Hypothesis is slow to load, and only a few cases need it.
        from conformance.harness.generation import for_each_example

        def example(draw: "Draw") -> None:
            if time.monotonic() > self._shrink_until:
                raise _StopShrinking
            self.draw, self._notes = draw, []
            with self._recording_failure():
                # Hypothesis may have abandoned the previous example between two draws.
                self.world.finish()
                check()
                self.world.finish()

        # Wait for the lock in the event loop. A blocking wait would look like a suspended suite.
        self.world.loop.pause(math.inf, until=lambda: _generating.acquire(blocking=False))
        self._smallest, self._shrink_until = None, math.inf
        try:
            for_each_example(example, examples * self.factor, self.seed)
        except (ViolationError, AssertionError, NotRepeatableError, _StopShrinking):
            if self._smallest is None:
                raise
        finally:
            self.world.loop.wait_scale = 1
            _generating.release()
        # Report the failure even if Hypothesis could not repeat it.
        if self._smallest is not None:
            raise ViolationError(self._smallest)

    @contextmanager
    def _recording_failure(self) -> Iterator[None]:
        """Keep a failure in this block as the smallest so far, and decide whether to shrink it."""
        try:
            yield
        except (ViolationError, AssertionError) as error:
            violation, example = self.world.violation_of(error), "; ".join(self._notes)
            self.world.clear()
            if self._smallest is None:
                self._shrink_until = time.monotonic() + self.shrink_seconds
                if violation.kind == "hang":
                    # The case has already failed, so shrinking can risk false hangs to save time.
                    self.world.loop.wait_scale = _SHRINK_TIMEOUT_FRACTION
            elif violation.kind == "hang" and self.world.loop.wait_scale < 1:
                example += " (shrunk from a hang of a whole timeout)"
            self._smallest = replace(violation, example=example)
            if not self.shrink_seconds or self.world.ports.was_stolen:
                raise _StopShrinking from None
            raise
