"""Letting adapters exit by themselves while later cases run, and killing those that do not.

Checkers report leaks, and coverage tools write their data, only as a process exits. No thread waits
for that: whoever retires a process, or has nothing else to do, looks after those that are leaving.
"""

import atexit
import functools
import math
import threading
from collections.abc import Collection

from conformance.spec.rules import MAX_WORLD_SIZE
from conformance.system.limits import has_room_for_another_world
from conformance.system.processes import AdapterProcess
from conformance.system.unpatched import time

_LEAST_PATIENCE = 3.0
# For a port that is known to linger, and for children that hold the pipes of one that has exited.
BRIEF_PATIENCE = 0.25
# Patience is spent only by sleeping and computing. Waiting for a core may last this much longer.
_STARVED_FACTOR = 4
_LOOK_SECONDS, _NAP_SECONDS = 0.02, 0.002
# Between looks that are further apart, it may have waited for us to empty its pipes.
_LONGEST_SAMPLE = 0.3
# Once one process of a port has spun, another that computes for this long is taken to spin too.
_SPIN_SECONDS = 0.05
_MOST_LEAVING, _FEW_LEAVING, _MOST_BUSY = 64, 8, 2

_leaving: list["_Leaver"] = []
_lock = threading.RLock()
# The implementations of which a process has spun instead of exiting.
_spinners: set[str] = set()


def patience_for(timeout: float) -> float:
    return max(_LEAST_PATIENCE, timeout / 2)


def retire(process: AdapterProcess, *, is_due: bool, within: float = math.inf) -> None:
    """End its input. `is_due` means that its exit is judged. Kill it after `within` seconds."""
    _wait_at_exit()
    if not process.patience:
        process.dispose(was_due_to_exit=is_due)
        return
    process.close_input()
    with _lock:
        _leaving.append(_Leaver(process, is_due, within))
    tend()
    while _is_crowded():
        time.sleep(_LOOK_SECONDS)
        tend()


def tend(interval: float = _LOOK_SECONDS) -> None:
    """Look at each leaving process that has not been looked at for this long."""
    if _leaving and _lock.acquire(blocking=False):
        try:
            for leaver in list(_leaving):
                if time.monotonic() - leaver.last_look >= interval and leaver.is_over():
                    _leaving.remove(leaver)
                    leaver.end()
        finally:
            _lock.release()


def await_exits(
    processes: Collection[AdapterProcess] | None = None, seconds: float = math.inf
) -> None:
    """Of these processes, or else of all. Each tells of a bad ending as it goes."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with _lock:
            tend(0)
            if not any(processes is None or it.process in processes for it in _leaving):
                return
        time.sleep(_NAP_SECONDS)


@functools.cache
def _wait_at_exit() -> None:
    # Handlers run in reverse order, so this comes before the reaper kills what is left.
    atexit.register(await_exits)


def _is_crowded() -> bool:
    leaving = list(_leaving)
    if len(leaving) >= _MOST_LEAVING or sum(it.is_busy for it in leaving) > _MOST_BUSY:
        return True
    return len(leaving) >= _FEW_LEAVING and not has_room_for_another_world(MAX_WORLD_SIZE)


class _Leaver:
    def __init__(self, process: AdapterProcess, is_due: bool, within: float) -> None:
        self.process, self._is_due = process, is_due
        self._start = self.last_look = time.monotonic()
        self._within = within
        # True if it was computing at the last look, although most exits are over by then.
        self.is_busy = False
        self._slept = self._computed = 0.0
        self._computed_before: float | None = None
        self._exit_time = math.inf

    def is_over(self) -> bool:
        now, process = time.monotonic(), self.process
        sample, self.last_look = min(now - self.last_look, _LONGEST_SAMPLE), now
        process.drain_into_log()
        if process.exit_status() is not None:
            self._exit_time, self.is_busy = min(self._exit_time, now), False
            return process.has_closed_pipes or now - self._exit_time > BRIEF_PATIENCE
        is_running, computed = process.activity.is_running(), process.activity.processor_seconds()
        if self._computed_before is None:
            self._computed_before = computed
        self._computed = computed - self._computed_before
        self._slept += 0 if is_running else sample
        self.is_busy = is_running and now - self._start > BRIEF_PATIENCE
        may_spin = (
            process.implementation.name in _spinners and not process.log.is_inside_fatal_report
        )
        if may_spin and self._computed >= _SPIN_SECONDS:
            return True
        limit = min(self._within, _STARVED_FACTOR * process.patience)
        return self._slept + self._computed >= process.patience or now - self._start > limit

    def end(self) -> None:
        # One that was not due to exit may still have had work to do.
        is_spinning = self._is_due and self.is_busy and self._computed > self._slept
        if is_spinning:
            _spinners.add(self.process.implementation.name)
        self.process.dispose(was_due_to_exit=self._is_due, was_spinning=is_spinning)
