"""Keeps adapter processes that have passed a case, so that later cases can reuse them."""

import threading
from dataclasses import dataclass

from conformance.model.implementation import Implementation
from conformance.system.exits import retire
from conformance.system.processes import AdapterProcess

# This many are enough for most worlds of real processes.
_MOST_SPARES = 8
# Most cases need only one process. To free its memory, an unused spare is retired once this many
# others have arrived after it.
_LONGEST_WAIT = 24


@dataclass
class _Spare:
    process: AdapterProcess
    arrival: int


class Spares:
    """The spare processes, in rising order of how many cases each has passed. It is thread-safe."""

    def __init__(self) -> None:
        self._waiting: list[_Spare] = []
        self._arrivals = 0
        self._lock = threading.Lock()

    def take(self, implementation: Implementation, *, limited: bool) -> AdapterProcess | None:
        """Take the matching spare that has passed most cases, since it is the most warmed up.

        `limited` says whether the spare must have a memory limit or must have none. A limit, once
        set, cannot be lifted.
        """
        with self._lock:
            for spare in reversed(self._waiting):
                process = spare.process
                if (process.implementation, process.has_memory_limit) == (implementation, limited):
                    self._waiting.remove(spare)
                    return process
        return None

    def keep(self, process: AdapterProcess) -> None:
        with self._lock:
            self._arrivals += 1
            self._waiting.append(_Spare(process, self._arrivals))
            self._waiting.sort(key=lambda spare: spare.process.cases_passed)
            surplus = []
            for spare in list(self._waiting):
                if (
                    len(self._waiting) > _MOST_SPARES
                    or self._arrivals - spare.arrival > _LONGEST_WAIT
                ):
                    self._waiting.remove(spare)
                    surplus.append(spare.process)
        for unwanted in surplus:
            retire(unwanted, is_due=True)

    def close(self) -> None:
        while self._waiting:
            retire(self._waiting.pop().process, is_due=True)
