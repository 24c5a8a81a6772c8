"""The event loop, which moves the bytes of every pipe and socket while a case waits.

The loop runs on the case's own thread, and only during these calls. `wait` is for an event that
must come, and detects a hang. `pause` and `poll` run for a given time. `await_idle` runs until the
adapters have nothing left to do. A tick is the longest time that one step of the loop blocks.
"""

import math
import selectors
from collections.abc import Callable

from conformance.system import exits
from conformance.system.clock import Clock
from conformance.system.pool import Pool
from conformance.system.unpatched import time

Handler = Callable[[], object]
Condition = Callable[[], object]

# An exit status has no descriptor to wait on, so alarms are also checked this often.
_TICK = 0.05
# A pause that has lasted a second ticks slowly, since dozens of long cases may wait at once.
_SLOW_TICK = 0.25
_UNWATCHED = (None, None)
# A wait may last this many timeouts while an adapter computes.
_BUSY_FACTOR = 3
# A wait may last this many timeouts while bytes keep moving.
_PROGRESS_FACTOR = 12
# A wait earns one more timeout for this many bytes moved, so a trickle cannot extend it for ever.
_BYTES_PER_TIMEOUT = 2**16
# Even a shortened wait allows this long for an adapter that is only waiting for a core.
_LEAST_BUSY_SECONDS = 2
_SHORTEST_NAP, _LONGEST_NAP = 0.00005, 0.002
# An adapter that polls without sleeping never looks idle. It counts as idle once it has used this
# much processor time, plus an amount for each element of the largest array.
_SPIN_SECONDS, _SPIN_SECONDS_PER_ELEMENT = 0.03, 1e-6


class Loop:
    def __init__(self, timeout: float, adapters: Pool) -> None:
        self.timeout = timeout
        # Without deadlines nothing counts as a hang, since a debugger may be holding the adapter.
        self.has_deadlines = True
        self.clock = Clock()
        # This returns the seconds that the pending calls are known to sleep and to compute even
        # when they wait for no peer.
        self.own_delay: Callable[[], tuple[float, float]] = lambda: (0.0, 0.0)
        # An alarm is called after each step. It raises if a failure makes waiting pointless.
        self.alarms: list[Handler] = []
        self.waited = 0.0
        # This is the length of the last step if nothing happened in it, and otherwise 0.
        self.quiet_seconds = 0.0
        # A scale below 1 shortens the wait for an adapter that does nothing at all.
        self.wait_scale = 1.0
        self._adapters = adapters
        self._selector = selectors.DefaultSelector()
        self._handlers: dict[int, tuple[Handler | None, Handler | None]] = {}
        self._elements = 0
        self._last_progress = 0.0
        self.moved_bytes = 0

    @property
    def is_quiet(self) -> bool:
        """True if the last step was a whole tick in which nothing happened."""
        return self.quiet_seconds >= _TICK

    @property
    def last_wait(self) -> str:
        """The length of the last wait, worded for a message about a hang.

        A shortened wait gives no seconds, since a small number would make the suite look impatient.
        """
        return f"{self.waited:.1f} s" if self.wait_scale == 1 else "a shortened wait"

    def watch(self, fd: int, read: Handler | None = None, write: Handler | None = None) -> None:
        """Replace the handlers of a descriptor. With no handler, stop watching the descriptor."""
        if self._handlers.get(fd, _UNWATCHED) == (read, write):
            return
        if self._handlers.pop(fd, None):
            self._selector.unregister(fd)
        events = (selectors.EVENT_READ if read else 0) | (selectors.EVENT_WRITE if write else 0)
        if events:
            self._selector.register(fd, events)
            self._handlers[fd] = read, write

    def allow_for(self, elements: int) -> None:
        """Lengthen later waits to suit arrays of this many elements."""
        self._elements = max(self._elements, elements)

    def note_progress(self, moved_bytes: int) -> None:
        self.moved_bytes += moved_bytes
        self._last_progress = self.clock.now()

    def wait(self, done: Condition, factor: float = 1) -> bool:
        """Wait until `done` holds. On a hang, return False and leave the seconds in `waited`.

        The timeout is multiplied by `factor`. A slow adapter does not count as hung: the timeout
        restarts while a frame, request or reply is moving, and is extended while an adapter
        computes. Both extensions have a limit.
        """
        if done():
            return True
        if not self.has_deadlines:
            return self.pause(math.inf, until=done)
        start = self._last_progress = self.clock.now()
        moved_before = self.moved_bytes
        patience = self.timeout * factor * (1 + self._elements / 2**21)
        if factor <= 1:
            patience *= self.wait_scale
        busy_patience = _BUSY_FACTOR * patience * (1 + self._elements / 2**22)
        busy_patience = max(busy_patience, min(self.timeout * factor, _LEAST_BUSY_SECONDS))
        step = patience
        while not self.pause(step, until=done):
            now = self.clock.now()
            self.waited = now - start
            quiet = now - self._last_progress
            earned = (self.moved_bytes - moved_before) / _BYTES_PER_TIMEOUT
            if self.waited > (_PROGRESS_FACTOR + earned) * patience:
                return False
            if quiet < patience:
                step = patience - quiet
            elif quiet < busy_patience and self._adapters.is_busy(patience / 2):
                step = min(patience, busy_patience - quiet)
            else:
                return self.pause(0, until=done)
        return True

    def pause(self, seconds: float, until: Condition = lambda: False) -> bool:
        """Move bytes for `seconds`, or until the condition holds. Return whether it holds."""
        deadline = self.clock.now() + seconds
        while not until():
            remaining = deadline - self.clock.now()
            self._step(min(max(remaining, 0), _SLOW_TICK if seconds - remaining > 1 else _TICK))
            if until():
                break
            for alarm in self.alarms:
                alarm()
            if remaining <= 0:
                return False
        return True

    def poll(self, seconds: float, until: Condition) -> bool:
        """Like `pause`, but check the condition often, since no descriptor signals its change."""
        deadline = self.clock.now() + seconds
        nap = _SHORTEST_NAP
        while not until():
            if self.clock.now() > deadline:
                return False
            # The selector cannot wait for less than a millisecond.
            time.sleep(nap)
            nap = min(2 * nap, _LONGEST_NAP)
            self.pause(0)
        return True

    def await_idle(self, seconds: float = 0, until: Condition = lambda: False) -> bool:
        """Wait until the adapters are idle or the condition holds. Return whether it holds.

        The adapters are idle once no byte has moved while they slept for `seconds` plus twice the
        sleep in `own_delay`. A slow port or a busy machine thus lengthens the wait, and does not
        weaken the check that follows.
        """
        sleeps, computes = self.own_delay()
        # An adapter that computes does not look idle, so its known computing time need not be
        # added to the sleep. That time only delays taking the adapter for one that polls.
        needed, own = seconds + 2 * sleeps, seconds + 2 * (sleeps + computes)
        spin = _SPIN_SECONDS + own + _SPIN_SECONDS_PER_ELEMENT * self._elements
        idleness = self._adapters.idleness()
        progress, is_met = self._last_progress, False

        def is_over() -> bool:
            nonlocal progress, is_met
            is_met = bool(until())
            if is_met:
                return True
            if progress != self._last_progress:
                progress = self._last_progress
                idleness.restart()
            idleness.sample()
            return idleness.slept > needed or idleness.has_computed(spin)

        self.poll(max(self.timeout, 2 * own), is_over)
        return is_met or self.pause(0, until)

    def close(self) -> None:
        self._selector.close()

    def _step(self, seconds: float) -> None:
        ready = self._selector.select(seconds)
        self.quiet_seconds = 0.0 if ready else seconds
        if self.is_quiet:
            exits.tend()
        for key, events in ready:
            for index, event in enumerate((selectors.EVENT_READ, selectors.EVENT_WRITE)):
                # An earlier handler may have changed or closed this descriptor.
                if events & event and (handler := self._handlers.get(key.fd, _UNWATCHED)[index]):
                    handler()
