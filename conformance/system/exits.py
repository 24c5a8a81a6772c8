"""Lets adapters exit by themselves while later cases run, and kills those that do not.

Checkers report leaks, and coverage tools write their data, only as a process exits. To retire a
process is to close its input and put it on the list of leaving processes. No thread watches that
list: `tend` checks it whenever a process is retired or the event loop is quiet.

A process's patience is the number of seconds that it may sleep or compute before it is killed.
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
# This is the wait for a port that is known not to exit, and for an exited process's children to
# close its pipes.
BRIEF_PATIENCE = 0.25
# Time spent waiting for a core does not count, but no exit may take longer than this many
# times the patience.
_STARVED_FACTOR = 4
_LOOK_SECONDS, _NAP_SECONDS = 0.02, 0.002
# A longer gap between looks counts only as this much sleep, since the process may have been waiting
# for us to empty its pipes.
_LONGEST_SAMPLE = 0.3
# A process spins if it keeps computing instead of exiting. Once one process of a port has spun, the
# port's other processes are killed after computing for this long.
_SPIN_SECONDS = 0.05
_MOST_LEAVING, _FEW_LEAVING, _MOST_BUSY = 64, 8, 2

_leaving: list["_Leaver"] = []
_lock = threading.RLock()
# These implementations have had a process spin instead of exiting.
_spinners: set[str] = set()


def patience_for(timeout: float) -> float:
    """Return the seconds that a process gets to exit, given the run's timeout."""
    return max(_LEAST_PATIENCE, timeout / 2)


def retire(process: AdapterProcess, *, is_due: bool, within: float = math.inf) -> None:
    """Close the process's input, and let it exit. Wait only while too many others are exiting.

    `is_due` means that a bad exit counts as a failure. The process is killed once its patience is
    spent, or after `within` seconds.
    """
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
    """Check each leaving process, at most once per `interval`, and dispose of any that is done."""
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
    """Wait up to `seconds` for the given retired processes to end, or for all if none are given."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with _lock:
            tend(0)
            if not any(processes is None or leaver.process in processes for leaver in _leaving):
                return
        time.sleep(_NAP_SECONDS)


@functools.cache
def _wait_at_exit() -> None:
    # Exit handlers run in reverse order, so this wait comes before the reaper kills what is left.
    atexit.register(await_exits)


def _is_crowded() -> bool:
    """True if the leaving processes are too many, too busy, or short of the host's resources."""
    leaving = list(_leaving)
    if len(leaving) >= _MOST_LEAVING or sum(leaver.is_busy for leaver in leaving) > _MOST_BUSY:
        return True
    return len(leaving) >= _FEW_LEAVING and not has_room_for_another_world(MAX_WORLD_SIZE)


class _Leaver:
    """A retired process, and how much of its patience it has spent."""

    def __init__(self, process: AdapterProcess, is_due: bool, within: float) -> None:
        self.process, self._is_due = process, is_due
        self._start = self.last_look = time.monotonic()
        self._within = within
        # True if the process was computing at the last look, after `BRIEF_PATIENCE` had passed.
        self.is_busy = False
        self._slept = self._computed = 0.0
        self._computed_before: float | None = None
        self._exit_time = math.inf

    def is_over(self) -> bool:
        """Look at the process again. Return True if it has exited, or is to be killed."""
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
        if not is_running:
            self._slept += sample
        self.is_busy = is_running and now - self._start > BRIEF_PATIENCE
        may_spin = (
            process.implementation.name in _spinners and not process.log.is_inside_fatal_report
        )
        if may_spin and self._computed >= _SPIN_SECONDS:
            return True
        limit = min(self._within, _STARVED_FACTOR * process.patience)
        return self._slept + self._computed >= process.patience or now - self._start > limit

    def end(self) -> None:
        # A process that was not due to exit may have had real work to do.
        is_spinning = self._is_due and self.is_busy and self._computed > self._slept
        if is_spinning:
            _spinners.add(self.process.implementation.name)
        self.process.dispose(was_due_to_exit=self._is_due, was_spinning=is_spinning)
