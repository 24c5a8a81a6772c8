"""Time that leaves out the suite's own pauses, such as Ctrl-Z or a frozen container."""

from conformance.system.unpatched import time

# A loop looks at its clock many times a second, so a longer gap means that it was not running.
_LONGEST_GAP = 1.0
_SURE_GAP = 2.5


class Clock:
    def __init__(self) -> None:
        # Whether a gap was too long to be the suite's own computing.
        self.was_suspended = False
        self._last_look = time.monotonic()
        self._lost = 0.0

    def now(self) -> float:
        look = time.monotonic()
        if (gap := look - self._last_look) > _LONGEST_GAP:
            self._lost += gap - _LONGEST_GAP
            self.was_suspended |= gap > _SURE_GAP
        self._last_look = look
        return look - self._lost
