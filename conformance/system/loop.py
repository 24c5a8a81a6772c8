"""One thread that moves the bytes of every pipe and socket while a case waits for an event."""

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
# Once a pause has lasted a second. Dozens of holds wait at the same time.
_SLOW_TICK = 0.25
_UNWATCHED = (None, None)
_BUSY_FACTOR = 3
_PROGRESS_FACTOR = 12
# Steady traffic earns one more timeout for this many bytes. A drip cannot hold a wait for ever.
_BYTES_PER_TIMEOUT = 2**16
# Even a shortened wait allows this long for an adapter that is only waiting for a core.
_LEAST_BUSY_SECONDS = 2
_SHORTEST_NAP, _LONGEST_NAP = 0.00005, 0.002
# An adapter that polls without sleeping is never idle. Once it has used this much processor time,
# and more for each element in play, it has had its chance too.
_SPIN_SECONDS, _SPIN_SECONDS_PER_ELEMENT = 0.03, 1e-6


class Loop:
    def __init__(self, timeout: float, adapters: Pool) -> None:
        self.timeout = timeout
        # Without them nothing is a hang, since a debugger may be holding the adapter.
        self.has_deadlines = True
        self.clock = Clock()
        # How long the adapters' pending calls are known to sleep, and to compute, by themselves.
        self.own_delay: Callable[[], tuple[float, float]] = lambda: (0.0, 0.0)
        # Each raises if something has gone wrong that makes waiting pointless.
        self.alarms: list[Handler] = []
        self.waited = 0.0
        # How long the last step lasted if nothing happened in it, and otherwise 0.
        self.quiet_seconds = 0.0
        # Below 1, this shortens the wait for an adapter that does nothing at all.
        self.wait_scale = 1.0
        self._adapters = adapters
        self._selector = selectors.DefaultSelector()
        self._handlers: dict[int, tuple[Handler | None, Handler | None]] = {}
        self._elements = 0
        self._last_progress = 0.0
        self.moved_bytes = 0

    @property
    def is_quiet(self) -> bool:
        """Whether the last step was a whole tick in which nothing happened."""
        return self.quiet_seconds >= _TICK

    @property
    def last_wait(self) -> str:
        """For a message about a hang. A shortened wait's seconds would read as impatience."""
        return f"{self.waited:.1f} s" if self.wait_scale == 1 else "a shortened wait"

    def watch(self, fd: int, read: Handler | None = None, write: Handler | None = None) -> None:
        """Replace the handlers of a descriptor; with none, forget it."""
        if self._handlers.get(fd, _UNWATCHED) == (read, write):
            return
        if self._handlers.pop(fd, None):
            self._selector.unregister(fd)
        events = (selectors.EVENT_READ if read else 0) | (selectors.EVENT_WRITE if write else 0)
        if events:
            self._selector.register(fd, events)
            self._handlers[fd] = read, write

    def allow_for(self, elements: int) -> None:
        """Be more patient from now on, as arrays of this size are in play."""
        self._elements = max(self._elements, elements)

    def note_progress(self, moved_bytes: int) -> None:
        self.moved_bytes += moved_bytes
        self._last_progress = self.clock.now()

    def wait(self, done: Condition, factor: float = 1) -> bool:
        """Wait for an event that is due. False means a hang, after `waited` seconds.

        Slowness is no hang: the timeout starts again while a frame, request or reply is moving,
        and is stretched while an adapter computes. Both have a limit.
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
        """Move bytes for this long, or until the condition holds; say whether it does."""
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
        """As `pause`, for a condition that changes without waking the loop."""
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
        """Wait until the adapters have done all that they can, or the condition holds.

        They have once no byte has moved while they slept for `seconds`, and for twice their own
        sleep. So a slow port, or a busy machine, makes this longer and never weaker.
        """
        sleeps, computes = self.own_delay()
        # Computing shows from outside, so a runtime that warms up need not sleep any longer.
        needed, own = seconds + 2 * sleeps, seconds + 2 * (sleeps + computes)
        spin = _SPIN_SECONDS + own + _SPIN_SECONDS_PER_ELEMENT * self._elements
        idleness = self._adapters.idleness()
        progress, is_met = self._last_progress, False

        def is_over() -> bool:
            nonlocal progress, is_met
            if is_met := bool(until()):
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
