"""Running cases in threads, so that their waits overlap and their work does not pile up.

Only a few cases are *busy* at a time. One that has begun to wait steps aside, and the next starts.
"""

import threading
from collections.abc import Callable
from contextlib import suppress

from conformance.harness.world import World
from conformance.system.limits import has_room_for_another_world

# Enough for all holds and some more. It bounds the memory that the adapters take.
MOST_AT_ONCE = 72
# A case steps aside once nothing has happened for this long while its adapters slept.
_ASLEEP_SECONDS = 0.04
# An adapter that polls never sleeps, so its case steps aside after this long.
_POLLING_SECONDS = 0.5
# The host gives no sign when it has room again.
_CROWDED_SECONDS = 0.2


class _Cancelled(BaseException):
    """Not an Exception, which a trial would report."""


class Overlap:
    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []
        self._running: set[RunningSlot] = set()
        self._busy: set[RunningSlot] = set()
        self._changed = threading.Condition()
        self._is_cancelled = False

    def start(self, job: Callable[["RunningSlot"], None], most_busy: int, connections: int) -> None:
        """Wait until there is room. A busy case may still make this many connections."""
        with self._changed:
            while self._running and not self._has_room(most_busy, connections):
                self._changed.wait(_CROWDED_SECONDS)
            if self._is_cancelled:
                return
            turn = RunningSlot(self)
            self._running.add(turn)
            self._busy.add(turn)
        self._threads.append(threading.Thread(target=self._run, args=[job, turn]))
        self._threads[-1].start()

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def cancel(self) -> None:
        self._is_cancelled = True

    def raise_if_cancelled(self) -> None:
        if self._is_cancelled:
            raise _Cancelled

    def release(self, turn: "RunningSlot") -> None:
        with self._changed:
            self._busy.discard(turn)
            self._changed.notify()

    def _has_room(self, most_busy: int, connections: int) -> bool:
        return (
            len(self._busy) < most_busy
            and len(self._running) < MOST_AT_ONCE
            and has_room_for_another_world(connections * (len(self._busy) + 1))
        )

    def _run(self, job: Callable[["RunningSlot"], None], turn: "RunningSlot") -> None:
        try:
            with suppress(_Cancelled):
                job(turn)
        finally:
            with self._changed:
                self._running.remove(turn)
                self.release(turn)


class RunningSlot:
    """One case's place among those that run."""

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
        # A start may be work that does not show, as it is in a container.
        if not (self._is_busy and seconds) or world.pool.is_starting():
            return
        if world.pool.is_running():
            self._polling += seconds
        else:
            self._asleep += seconds
        if self._asleep >= _ASLEEP_SECONDS or self._polling >= _POLLING_SECONDS:
            self.step_aside()
