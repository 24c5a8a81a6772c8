"""Adapter processes that have passed a case, and wait for the next."""

import threading

from conformance.model.implementation import Implementation
from conformance.system.processes import AdapterProcess

# Enough for most worlds of real processes, and little memory even for a JVM.
_MOST = 8


class Spares:
    """The cases of several threads may share it."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Implementation, AdapterProcess]] = []
        self._lock = threading.Lock()

    def take(self, implementation: Implementation, *, limited: bool) -> AdapterProcess | None:
        """The one that has served most, since it is the warmest. A memory limit is permanent."""
        with self._lock:
            for entry in reversed(self._waiting):
                if (entry[0], entry[1].has_memory_limit) == (implementation, limited):
                    self._waiting.remove(entry)
                    return entry[1]
        return None

    def keep(self, implementation: Implementation, process: AdapterProcess) -> None:
        with self._lock:
            self._waiting.append((implementation, process))
            self._waiting.sort(key=lambda entry: entry[1].cases_passed)
            if len(self._waiting) > _MOST:
                self._waiting.pop(0)[1].dispose()

    def close(self) -> None:
        while self._waiting:
            self._waiting.pop()[1].dispose()
