"""Adapter processes that have passed a case, and wait for the next."""

import threading
from dataclasses import dataclass

from conformance.model.implementation import Implementation
from conformance.system.exits import retire
from conformance.system.processes import AdapterProcess

# Enough for most worlds of real processes.
_MOST = 8
# Most cases need only one. The others give up their memory once so many have come in after them.
_LONGEST_WAIT = 24


@dataclass
class _Spare:
    process: AdapterProcess
    arrival: int


class Spares:
    """The cases of several threads may share it."""

    def __init__(self) -> None:
        self._waiting: list[_Spare] = []
        self._arrivals = 0
        self._lock = threading.Lock()

    def take(self, implementation: Implementation, *, limited: bool) -> AdapterProcess | None:
        """The one that has served most, since it is the warmest. A memory limit is permanent."""
        with self._lock:
            for it in reversed(self._waiting):
                process = it.process
                if (process.implementation, process.has_memory_limit) == (implementation, limited):
                    self._waiting.remove(it)
                    return process
        return None

    def keep(self, process: AdapterProcess) -> None:
        with self._lock:
            self._arrivals += 1
            self._waiting.append(_Spare(process, self._arrivals))
            self._waiting.sort(key=lambda it: it.process.cases_passed)
            surplus = []
            for it in list(self._waiting):
                if len(self._waiting) > _MOST or self._arrivals - it.arrival > _LONGEST_WAIT:
                    self._waiting.remove(it)
                    surplus.append(it.process)
        for unwanted in surplus:
            retire(unwanted, is_due=True)

    def close(self) -> None:
        while self._waiting:
            retire(self._waiting.pop().process, is_due=True)
