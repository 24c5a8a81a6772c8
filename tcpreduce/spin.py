"""Polls a socket briefly before a small round sleeps on it.

Waking a process on an idle core takes longer than the rest of a small round, so it is faster to
spin. But a spin helps only if the answer comes soon and no other process wants the core. The time
lost in unsuccessful spins is therefore limited in each period.
"""

import ctypes
import math
import os
import sys
from collections.abc import Callable
from time import monotonic

_LONGEST_SPIN = 0.0003
# A pass of the loop that takes this long has lost the core, or the GIL, to someone else.
_LONGEST_PASS = 0.00002
# Once spins have lost this many seconds in a period, spinning stops until the period ends.
_ALLOWANCE = 0.005
_PERIOD = 0.25
# After this long, a spin yields the core. A slow pass then shows that another process wanted it.
_FIRST_YIELD = 0.00002

# In some Pythons, os.sched_yield keeps the GIL while another process has the core.
_yield_core = ctypes.CDLL(None).sched_yield


def has_a_core_each(ranks: int) -> bool:
    """True if there is a core for each rank. Ranks that share cores are faster without a spin."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
    # A process with one core has probably been pinned by its launcher, as have the other ranks.
    return ranks <= (cores if cores > 1 else os.cpu_count() or 1)


class Spinner:
    def __init__(self) -> None:
        self._period_ends = self._rests_until = -math.inf
        self._lost = 0.0

    def spin(self, poll: Callable[[int], object]) -> bool:
        """Call `poll` repeatedly for a short time, and return whether it reported an event."""
        started = now = monotonic()
        if now < self._rests_until:
            return False
        while not poll(0):
            if now - started > _FIRST_YIELD:
                _yield_core()
            before, now = now, monotonic()
            if now - before > _LONGEST_PASS or now - started > _LONGEST_SPIN:
                self._count_as_lost(started, now)
                return False
        return True

    def _count_as_lost(self, started: float, now: float) -> None:
        if now > self._period_ends:
            self._period_ends, self._lost = now + _PERIOD, 0.0
        self._lost += now - started
        if self._lost > _ALLOWANCE:
            self._rests_until = self._period_ends
