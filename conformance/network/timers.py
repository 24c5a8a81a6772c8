"""Actions that are due later, for a loop that has no clock of its own."""

import bisect
import time

from conformance.system.loop import Condition, Handler


class Timers:
    def __init__(self) -> None:
        self._waiting: list[tuple[float, Handler]] = []

    @property
    def soonest(self) -> float | None:
        return self._waiting[0][0] if self._waiting else None

    def after(self, seconds: float, action: Handler) -> None:
        bisect.insort(self._waiting, (time.monotonic() + seconds, action), key=lambda it: it[0])

    def expiry(self, seconds: float) -> Condition:
        """A condition that holds once this time has passed."""
        expired: list[bool] = []
        self.after(seconds, lambda: expired.append(True))
        return lambda: expired

    def run_due(self) -> None:
        while self._waiting and self._waiting[0][0] <= time.monotonic():
            self._waiting.pop(0)[1]()
