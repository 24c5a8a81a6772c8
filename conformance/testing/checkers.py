"""Makes a checker's report, such as a sanitizer's, fail a test that uses the `world` fixture."""

from collections.abc import Callable
from dataclasses import replace

from conformance.harness.world import World
from conformance.model.ending import CheckerReport, ProcessEnding
from conformance.reports.escaping import printable
from conformance.system.exits import BRIEF_PATIENCE, await_exits


class CheckerWatch:
    """Collects the checkers' reports on the processes of one test.

    A report that the test's failure does not show, such as one that comes after the test has ended,
    is passed to `to_session`.
    """

    def __init__(self, world: World, to_session: Callable[[ProcessEnding], None]) -> None:
        self._world, self._to_session = world, to_session
        self._endings: list[ProcessEnding] = []
        self._shown: dict[str, CheckerReport] = {}
        world.on_bad_end = self._on_bad_end
        self._is_over = False

    def failure(self) -> str:
        """End the test's processes, and return the text of their reports, or "" if none came.

        A leak is reported only when a process exits, so this waits briefly for the exits.
        """
        self._world.clear()
        processes = list(self._world.started)
        await_exits(processes, BRIEF_PATIENCE)
        reports = [report for ending in self._endings for report in ending.reports]
        reports += [report for process in processes for report in process.reports()]
        self._shown = {report.finding: report for report in reports}
        lines = [f"{report.checker} reported: {name}" for name, report in self._shown.items()]
        lines += [f"| {line}" for report in reports[:1] for line in report.text.split("\n")]
        return printable("\n".join(lines))

    def end_test(self) -> None:
        self._is_over = True
        for ending in self._endings:
            self._on_bad_end(ending)

    def _on_bad_end(self, ending: ProcessEnding) -> None:
        if not self._is_over:
            self._endings.append(ending)
        elif unshown := tuple(
            report for report in ending.reports if report.finding not in self._shown
        ):
            # Pass on only the reports. The suite's own cases judge how a process exits.
            self._to_session(replace(ending, reports=unshown, was_due_to_exit=False))
