"""Where adapter processes come from, and where they end."""

import math
import time
from collections.abc import Iterable
from contextlib import ExitStack

from conformance.model.implementation import Implementation
from conformance.system import exits
from conformance.system.activity import Activity, Idleness
from conformance.system.processes import AdapterProcess
from conformance.system.spares import Spares

_BUSY_SAMPLE = 0.2


class Pool:
    def __init__(self) -> None:
        self.spares: Spares | None = None
        # True if this case limits its processes' memory. Such cases share spares with no others.
        self.limits_memory = False
        # The most cases that one of its processes had passed before it came here.
        self.earlier_cases = 0
        self._running: list[AdapterProcess] = []
        self._idle: list[AdapterProcess] = []

    def acquire(self, implementation: Implementation) -> AdapterProcess:
        """An idle process of this implementation, a spare one, or else a new one."""
        for process in self._idle:
            if process.implementation == implementation:
                self._idle.remove(process)
                return process
        spare = (
            self.spares.take(implementation, limited=self.limits_memory) if self.spares else None
        )
        process = spare or AdapterProcess(implementation)
        self.earlier_cases = max(self.earlier_cases, process.cases_passed)
        self._running.append(process)
        return process

    def release(self, process: AdapterProcess) -> None:
        """Take back a process that is fit to serve again."""
        self._idle.append(process)

    def can_pass_on(self, process: AdapterProcess) -> bool:
        is_wanted = self.spares is not None and process.implementation.reuse
        # A checker's report is told as its process ends, and must be put down to this case.
        return is_wanted and self.is_idle(process) and not (process.is_spent or process.reports())

    def pass_on(self, process: AdapterProcess) -> None:
        """Leave it for a later case."""
        assert self.spares is not None
        self._forget(process)
        process.cases_passed += 1
        self.spares.keep(process)

    def is_idle(self, process: AdapterProcess) -> bool:
        return process in self._idle

    def is_busy(self, most_seconds: float = _BUSY_SAMPLE) -> bool:
        """Whether one of the adapters is computing, or waiting only for a core."""
        activity = Activity(member for process in self._running for member in process.family())
        before = activity.processor_seconds()
        time.sleep(seconds := min(most_seconds, _BUSY_SAMPLE))
        has_computed = activity.processor_seconds() - before > seconds / 8
        return has_computed or activity.is_running()

    def is_starting(self) -> bool:
        """Whether one of the adapters has yet to answer its greeting."""
        return not all(process.activity.members for process in self._running)

    def is_running(self) -> bool:
        """Whether one of the adapters has work to do at this moment."""
        return any(process.activity.is_running() for process in self._running)

    def idleness(self) -> Idleness:
        return Idleness([process.activity for process in self._running])

    def retire(self, process: AdapterProcess, within: float = math.inf) -> None:
        """Let it exit by itself. The exit is judged only if it is idle."""
        is_due = self.is_idle(process)
        self._forget(process)
        exits.retire(process, is_due=is_due, within=within)

    def kill(self, processes: Iterable[AdapterProcess]) -> None:
        # All are killed before the first is waited for, and even if one of the steps fails.
        with ExitStack() as disposals:
            for process in processes:
                self._forget(process)
                disposals.callback(process.dispose)
                process.let_report_finish()
                process.kill()

    def _forget(self, process: AdapterProcess) -> None:
        self._running.remove(process)
        self._idle = [idle for idle in self._idle if idle is not process]
