"""Schedules actions for later. The event loop has no timers, so its user calls `run_due`."""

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
        bisect.insort(
            self._waiting, (time.monotonic() + seconds, action), key=lambda timer: timer[0]
        )

    def expiry(self, seconds: float) -> Condition:
        """Return a condition that becomes true when a timer of `seconds` has run."""
        expired: list[bool] = []
        self.after(seconds, lambda: expired.append(True))
        return lambda: expired

    def run_due(self) -> None:
        while self._waiting and self._waiting[0][0] <= time.monotonic():
            _, action = self._waiting.pop(0)
            action()
