"""The deadline of a whole call, however many system calls it takes."""

import logging
import math
from collections.abc import Callable
from time import monotonic, thread_time

from tcpreduce.errors import TransportError, TransportTimeoutError

log = logging.getLogger("tcpreduce")

REPORT_INTERVAL = 30.0
# Waits are cut into ticks of this length. Between ticks, a blocked call checks its deadline and its
# other peers, and notices a close() or a Ctrl-C that the system delivered to another thread.
TICK_MS = 50
TICK = TICK_MS / 1000
# In a large world, ticks are spaced out so that `on_tick` takes at most this share of the time.
_ON_TICK_SHARE = 0.005


def check_timeout(name: str, seconds: float | None) -> None:
    if seconds is None:
        return
    if not isinstance(seconds, int | float):
        raise TypeError(f"{name} must be a number of seconds or None, got {seconds!r}")
    if not seconds > 0:
        raise ValueError(f"{name} must be above 0 seconds, or None for no limit, got {seconds}")


class Deadline:
    """The time left for one call. Every loop that waits calls `check` on each pass."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds or math.inf
        self.is_cancelled = False
        self.restart()

    def restart(self) -> None:
        self._started = monotonic()
        self.on_tick: Callable[[object], object] | None = None
        self._next_tick = TICK
        self._last_report = 0.0

    def remaining(self) -> float:
        return self._seconds - (monotonic() - self._started)

    def check(self, awaited: object) -> None:
        """Raise if the call is cancelled or out of time. Messages name what is `awaited`.

        Once per tick, this also calls `on_tick`, and logs a warning if the wait has been long.
        """
        if self.is_cancelled:
            raise TransportError(f"cancelled while waiting for {awaited}")
        waited = monotonic() - self._started
        if waited >= self._seconds:
            raise TransportTimeoutError(
                f"timed out after {self._seconds:g} s waiting for {awaited}"
            )
        if waited < self._next_tick:
            return
        before = thread_time()
        if self.on_tick:
            self.on_tick(awaited)
        self._next_tick = waited + max(TICK, (thread_time() - before) / _ON_TICK_SHARE)
        if waited >= self._last_report + REPORT_INTERVAL:
            self._last_report = waited
            log.warning("still waiting for %s after %.0f s", str(awaited), waited)
