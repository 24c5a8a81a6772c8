"""Where adapter processes come from, and where they end."""

from collections.abc import Iterable
from contextlib import ExitStack

from conformance.model.implementation import Implementation
from conformance.system.processes import AdapterProcess, any_busy


class Pool:
    def __init__(self) -> None:
        self._running: dict[AdapterProcess, Implementation] = {}
        self._idle: list[AdapterProcess] = []

    def acquire(self, implementation: Implementation) -> AdapterProcess:
        """An idle process of this implementation, or else a new one."""
        for process in self._idle:
            if self._running[process] == implementation:
                self._idle.remove(process)
                return process
        process = AdapterProcess(implementation)
        self._running[process] = implementation
        return process

    def release(self, process: AdapterProcess) -> None:
        """Take back a process that is fit to serve again."""
        self._idle.append(process)

    def is_idle(self, process: AdapterProcess) -> bool:
        return process in self._idle

    def is_busy(self) -> bool:
        return any_busy(list(self._running))

    def discard(self, processes: Iterable[AdapterProcess]) -> None:
        # All are killed before the first is waited for, and even if one of the steps fails.
        with ExitStack() as disposals:
            for process in processes:
                del self._running[process]
                self._idle = [idle for idle in self._idle if idle is not process]
                disposals.callback(process.dispose)
                process.kill()
