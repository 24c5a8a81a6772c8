"""Checkers' reports under the `world` fixture."""

from collections.abc import Callable
from dataclasses import replace

from conformance.harness.world import World
from conformance.model.ending import CheckerReport, ProcessEnding
from conformance.reports.escaping import printable
from conformance.system.exits import BRIEF_PATIENCE, await_exits


class CheckerWatch:
    """A report fails the test. One that the test does not tell of goes on to the session."""

    def __init__(self, world: World, to_session: Callable[[ProcessEnding], None]) -> None:
        self._world, self._to_session = world, to_session
        self._heard: list[ProcessEnding] = []
        self._told: dict[str, CheckerReport] = {}
        world.on_bad_end = self._hear
        self._is_over = False

    def failure(self) -> str:
        """Empty if there is no report. A leak shows only at the exit, so this waits a moment."""
        self._world.clear()
        processes = list(self._world.started)
        await_exits(processes, BRIEF_PATIENCE)
        reports = [report for ending in self._heard for report in ending.reports]
        reports += [report for process in processes for report in process.reports()]
        self._told = {report.finding: report for report in reports}
        lines = [f"{report.checker} reported: {name}" for name, report in self._told.items()]
        lines += [f"| {line}" for report in reports[:1] for line in report.text.split("\n")]
        return printable("\n".join(lines))

    def end_test(self) -> None:
        self._is_over = True
        for ending in self._heard:
            self._hear(ending)

    def _hear(self, ending: ProcessEnding) -> None:
        if not self._is_over:
            self._heard.append(ending)
        elif untold := tuple(it for it in ending.reports if it.finding not in self._told):
            # How a process exits is for the suite's own cases to judge.
            self._to_session(replace(ending, reports=untold, was_due_to_exit=False))
