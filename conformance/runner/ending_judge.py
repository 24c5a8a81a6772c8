"""The verdict on how a run's processes lived and ended: checkers' reports, and clean exits.

A process may end long after its case has passed. So bad endings are gathered from the whole run,
and become one result for each finding and one for all unclean exits.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from conformance.config.settings import Settings
from conformance.model.case import Case
from conformance.model.ending import (
    CLEAN_EXIT,
    RACE,
    CheckerReport,
    ProcessEnding,
)
from conformance.model.events import Exited
from conformance.model.results import CaseResult, failure_of
from conformance.model.violation import Check, Kind, Violation

# From some endings and the case that they fail, the command that meets them again.
Rerun = Callable[[Sequence[ProcessEnding], Case], str]
# The lower an origin's number, the better an example it makes.
Order = Callable[[str], int]

# A race need not show every time, so its `rerun` has this many of the cases that met it.
_EXAMPLES_OF_A_RACE = 5
_LINGERS = "the adapter does not exit at the end of its input"


@dataclass
class _Sightings:
    """Of one finding, or of unclean exits."""

    report: CheckerReport | None
    examples: list[ProcessEnding] = field(default_factory=list)
    count: int = 0
    implementations: set[str] = field(default_factory=set)

    def add(self, ending: ProcessEnding, order: Order) -> None:
        self.count += 1
        self.implementations.add(ending.implementation)
        if all(ending.origin != example.origin for example in self.examples):
            # One case is enough to show it in a fresh process, so those make the best examples.
            ranked = sorted(
                [*self.examples, ending], key=lambda it: (it.was_reused, order(it.origin))
            )
            is_race = self.report and self.report.kind == RACE
            self.examples = ranked[: _EXAMPLES_OF_A_RACE if is_race else 1]

    @property
    def where(self) -> str:
        first, others = self.examples[0], self.count - 1
        more = f", and in {others:,} more {'process' if others == 1 else 'processes'}"
        return f"in {first.lane} of {first.origin}{more * bool(others)}"


class EndingJudge:
    """Any thread may add an ending."""

    def __init__(self, settings: Settings, rerun: Rerun, order: Order = lambda origin: 0) -> None:
        self._settings, self._rerun, self._order = settings, rerun, order
        self._sightings: dict[Case, _Sightings] = {}
        self._lock = threading.Lock()

    def add(self, ending: ProcessEnding) -> None:
        met: dict[Case, CheckerReport | None] = {report.case: report for report in ending.reports}
        if ending.is_unclean:
            met[CLEAN_EXIT] = None
        with self._lock:
            for case, report in met.items():
                self._sightings.setdefault(case, _Sightings(report)).add(ending, self._order)

    @property
    def has_failed(self) -> bool:
        return any(result.exit_status(strict=self._settings.strict) for result in self.failures())

    def failures(self) -> list[CaseResult]:
        """Known failures too. Findings come first."""
        with self._lock:
            results = [self._failure(case, seen) for case, seen in self._sightings.items()]
        return sorted(results, key=lambda result: result.case == CLEAN_EXIT)

    def settle(self, passes: Sequence[CaseResult]) -> list[CaseResult]:
        """The failures, and each of these passes whose rule has none."""
        failures = self.failures()
        failed_rules = {result.case.rule for result in failures}
        return failures + [result for result in passes if result.case.rule not in failed_rules]

    def _failure(self, case: Case, sightings: _Sightings) -> CaseResult:
        report, first = sightings.report, sightings.examples[0]
        result = _of_report(report, sightings) if report else _of_exit(first, sightings)
        is_mixed = len(self._settings.implementations) > 1
        return replace(
            result,
            outcome="known-failure" if self._settings.lists(case) else "fail",
            at_fault=sorted(sightings.implementations) if is_mixed else [],
            rerun=first.rerun or self._rerun(sightings.examples, case),
            met_in=tuple(example.origin for example in sightings.examples),
            needs_reuse=first.was_reused,
        )


def _of_report(report: CheckerReport, sightings: _Sightings) -> CaseResult:
    expected, seen = "no report from a checker", f"{report.checker} reported this {sightings.where}"
    violation = Violation(Check.ALIVE, "wrong", expected, seen, log=report.text)
    return replace(failure_of(report.case, violation), diagnosis=report.finding)


def _of_exit(first: ProcessEnding, sightings: _Sightings) -> CaseResult:
    exited, lingered = Exited(first.lane, first.status), first.status is None
    kind: Kind = "hang" if lingered else "crash" if exited.signal else "wrong"
    expected = "an exit with status 0 after `close` and the end of the input"
    seen = f"it {'had to be killed' if lingered else exited} {sightings.where}"
    violation = Violation(Check.END, kind, expected, seen, log=first.log)
    diagnosis = _LINGERS if lingered else f"the adapter {exited} at the end of its input"
    return replace(failure_of(CLEAN_EXIT, violation), diagnosis=diagnosis)
