"""One clock for a whole call, however many system calls it takes."""

import logging
import math
from collections.abc import Callable
from time import monotonic

from tcpreduce.errors import TransportTimeoutError

log = logging.getLogger("tcpreduce")

REPORT_INTERVAL = 30.0
# No single wait is longer than this, so a blocked call keeps looking at its deadline, at its
# other peers, and at a Ctrl-C that the system delivered to another thread.
TICK_MS = 50
TICK = TICK_MS / 1000


def check_timeout(name: str, seconds: float | None) -> None:
    if seconds is None:
        return
    if not isinstance(seconds, int | float):
        raise TypeError(f"{name} must be a number of seconds or None, got {seconds!r}")
    if not seconds > 0:
        raise ValueError(f"{name} must be above 0 seconds, or None for no limit, got {seconds}")


class Deadline:
    """The time left for one call. Every loop that waits calls `check` on each pass."""

    __slots__ = ("_next_report", "_next_tick", "_seconds", "_started", "on_tick")

    def __init__(self, seconds: float | None) -> None:
        self._started = monotonic()
        self._seconds = seconds or math.inf
        self._next_tick = TICK
        self._next_report = REPORT_INTERVAL
        self.on_tick: Callable[[object], None] | None = None

    def remaining(self) -> float:
        return self._seconds - (monotonic() - self._started)

    def check(self, awaited: object) -> None:
        """Raise if time is up. Once a tick, call `on_tick`, and log if the wait is long."""
        waited = monotonic() - self._started
        if waited >= self._seconds:
            raise TransportTimeoutError(
                f"timed out after {self._seconds:g} s waiting for {awaited}"
            )
        if waited < self._next_tick:
            return
        self._next_tick = waited + TICK
        if self.on_tick:
            self.on_tick(awaited)
        if waited >= self._next_report:
            self._next_report = waited + REPORT_INTERVAL
            log.warning("still waiting for %s after %.0f s", str(awaited), waited)
