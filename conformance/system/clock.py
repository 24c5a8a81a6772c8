"""A clock that leaves out the time for which the suite was suspended, as by Ctrl-Z."""

from conformance.system.unpatched import time

# The loop reads its clock many times a second, so a longer gap means that it was not running.
_LONGEST_GAP = 1.0
_SUSPENSION_GAP = 2.5


class Clock:
    def __init__(self) -> None:
        # True once a gap was too long for the suite's own computing to explain.
        self.was_suspended = False
        self._last_look = time.monotonic()
        self._lost = 0.0

    def now(self) -> float:
        look = time.monotonic()
        if (gap := look - self._last_look) > _LONGEST_GAP:
            self._lost += gap - _LONGEST_GAP
            self.was_suspended |= gap > _SUSPENSION_GAP
        self._last_look = look
        return look - self._lost
