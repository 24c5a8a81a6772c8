"""Hands out adapter processes to a world, and takes them back."""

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
    """The adapter processes of one world.

    An idle process has been released, and may serve this world again. A spare is a process that an
    earlier case has passed on.
    """

    def __init__(self) -> None:
        self.spares: Spares | None = None
        # True if this case limits its processes' memory. It then takes only spares with a limit.
        self.limits_memory = False
        # This is the highest `cases_passed` among the processes that this pool has acquired.
        self.earlier_cases = 0
        self._running: list[AdapterProcess] = []
        self._idle: list[AdapterProcess] = []

    def acquire(self, implementation: Implementation) -> AdapterProcess:
        """Return an idle process of this implementation, or a spare, or else a new process."""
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
        """Take back a process that is fit to serve this world again, and mark it as idle."""
        self._idle.append(process)

    def can_pass_on(self, process: AdapterProcess) -> bool:
        """True if reuse is on and the process is fit to serve a later case."""
        is_wanted = self.spares is not None and process.implementation.reuse
        # A process with a checker's report must end here, or a later case would get the blame.
        return is_wanted and self.is_idle(process) and not (process.is_spent or process.reports())

    def pass_on(self, process: AdapterProcess) -> None:
        """Keep the process as a spare for a later case."""
        assert self.spares is not None
        self._forget(process)
        process.cases_passed += 1
        self.spares.keep(process)

    def is_idle(self, process: AdapterProcess) -> bool:
        return process in self._idle

    def is_busy(self, most_seconds: float) -> bool:
        """Watch the adapters briefly. Return True if any computes, or is waiting for a core."""
        activity = Activity(member for process in self._running for member in process.family())
        before = activity.processor_seconds()
        seconds = min(most_seconds, _BUSY_SAMPLE)
        time.sleep(seconds)
        has_computed = activity.processor_seconds() - before > seconds / 8
        return has_computed or activity.is_running()

    def is_starting(self) -> bool:
        """True if any adapter has yet to answer its greeting."""
        return not all(process.activity.members for process in self._running)

    def is_running(self) -> bool:
        """True if any adapter has work to do at this moment."""
        return any(process.activity.is_running() for process in self._running)

    def idleness(self) -> Idleness:
        return Idleness([process.activity for process in self._running])

    def retire(self, process: AdapterProcess, within: float = math.inf) -> None:
        """Let the process exit by itself. Its exit is judged only if the process is idle."""
        is_due = self.is_idle(process)
        self._forget(process)
        exits.retire(process, is_due=is_due, within=within)

    def kill(self, processes: Iterable[AdapterProcess]) -> None:
        # The stack disposes of the processes after all have been killed, even if a step fails.
        with ExitStack() as disposals:
            for process in processes:
                self._forget(process)
                disposals.callback(process.dispose)
                process.let_report_finish()
                process.kill()

    def _forget(self, process: AdapterProcess) -> None:
        self._running.remove(process)
        self._idle = [idle for idle in self._idle if idle is not process]
