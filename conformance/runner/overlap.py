"""Runs cases in threads, so that their waits overlap but their work does not.

A case is *busy* from its start, and only a few may be busy at a time. Once its adapters only wait,
the case *steps aside*: it keeps running but is not counted as busy, so the next case can start.
"""

import threading
from collections.abc import Callable
from contextlib import suppress

from conformance.harness.world import World
from conformance.system.limits import has_room_for_another_world

# This leaves room for all the holds and a few other cases, and bounds the adapters' memory.
MOST_AT_ONCE = 72
# A case steps aside once nothing has happened for this long while its adapters slept.
_ASLEEP_SECONDS = 0.04
# An adapter that polls never sleeps, so its case steps aside after this long.
_POLLING_SECONDS = 0.5
# Nothing signals that the host has resources again, so they are checked at this interval.
_CROWDED_SECONDS = 0.2


class _Cancelled(BaseException):
    """Ends a case's thread. It is not an Exception, because `run_trial` would report that."""


class Overlap:
    """Starts each job in a thread, as soon as there is room for it."""

    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []
        self._running: set[RunningSlot] = set()
        self._busy: set[RunningSlot] = set()
        self._changed = threading.Condition()
        self._is_cancelled = False

    def start(self, job: Callable[["RunningSlot"], None], most_busy: int, connections: int) -> None:
        """Wait for room, and start the job. Each busy case may yet open `connections` sockets."""
        with self._changed:
            while self._running and not self._has_room(most_busy, connections):
                self._changed.wait(_CROWDED_SECONDS)
            if self._is_cancelled:
                return
            slot = RunningSlot(self)
            self._running.add(slot)
            self._busy.add(slot)
        self._threads.append(threading.Thread(target=self._run, args=[job, slot]))
        self._threads[-1].start()

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def cancel(self) -> None:
        self._is_cancelled = True

    def raise_if_cancelled(self) -> None:
        if self._is_cancelled:
            raise _Cancelled

    def release(self, slot: "RunningSlot") -> None:
        with self._changed:
            self._busy.discard(slot)
            self._changed.notify()

    def _has_room(self, most_busy: int, connections: int) -> bool:
        return (
            len(self._busy) < most_busy
            and len(self._running) < MOST_AT_ONCE
            and has_room_for_another_world(connections * (len(self._busy) + 1))
        )

    def _run(self, job: Callable[["RunningSlot"], None], slot: "RunningSlot") -> None:
        try:
            with suppress(_Cancelled):
                job(slot)
        finally:
            with self._changed:
                self._running.remove(slot)
                self.release(slot)


class RunningSlot:
    """A running case's handle on the Overlap, through which the case steps aside."""

    def __init__(self, overlap: Overlap) -> None:
        self._overlap = overlap
        self._is_busy = True
        self._asleep = self._polling = 0.0

    def watch(self, world: World) -> None:
        """Step aside once this world only waits, and end its case if the run is cancelled."""
        world.loop.alarms += [self._overlap.raise_if_cancelled, lambda: self._notice_wait(world)]

    def step_aside(self) -> None:
        self._is_busy = False
        self._overlap.release(self)

    def _notice_wait(self, world: World) -> None:
        seconds = world.loop.quiet_seconds
        # An adapter that is starting may look idle while it works, as it does in a container.
        if not (self._is_busy and seconds) or world.pool.is_starting():
            return
        if world.pool.is_running():
            self._polling += seconds
        else:
            self._asleep += seconds
        if self._asleep >= _ASLEEP_SECONDS or self._polling >= _POLLING_SECONDS:
            self.step_aside()
