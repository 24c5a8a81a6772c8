"""Turns the bad endings of a run's processes into results: checkers' findings and unclean exits.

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

# Given some endings and the case that they fail, this returns a command that reproduces them.
Rerun = Callable[[Sequence[ProcessEnding], Case], str]
# This ranks an ending's origin, such as a case id. The lowest makes the best example.
Order = Callable[[str], int]

# A race does not show every time, so its `rerun` command has up to this many cases.
_EXAMPLES_OF_A_RACE = 5
_LINGERS = "the adapter does not exit at the end of its input"


@dataclass
class _Sightings:
    """All the occurrences of one finding, or of unclean exits if `report` is None."""

    report: CheckerReport | None
    examples: list[ProcessEnding] = field(default_factory=list)
    count: int = 0
    implementations: set[str] = field(default_factory=set)

    def add(self, ending: ProcessEnding, order: Order) -> None:
        self.count += 1
        self.implementations.add(ending.implementation)
        if all(ending.origin != example.origin for example in self.examples):
            # Fresh processes make the best examples, because a single case reproduces the ending.
            ranked = sorted(
                [*self.examples, ending],
                key=lambda example: (example.was_reused, order(example.origin)),
            )
            is_race = self.report and self.report.kind == RACE
            self.examples = ranked[: _EXAMPLES_OF_A_RACE if is_race else 1]

    @property
    def where(self) -> str:
        first, others = self.examples[0], self.count - 1
        place = f"in {first.lane} of {first.origin}"
        if not others:
            return place
        return f"{place}, and in {others:,} more {'process' if others == 1 else 'processes'}"


class EndingJudge:
    """Collects bad endings, from any thread, and makes results of them."""

    def __init__(self, settings: Settings, rerun: Rerun, order: Order = lambda origin: 0) -> None:
        self._settings, self._rerun, self._order = settings, rerun, order
        self._sightings: dict[Case, _Sightings] = {}
        self._lock = threading.Lock()

    def add(self, ending: ProcessEnding) -> None:
        reports_by_case: dict[Case, CheckerReport | None] = {
            report.case: report for report in ending.reports
        }
        if ending.is_unclean:
            reports_by_case[CLEAN_EXIT] = None
        with self._lock:
            for case, report in reports_by_case.items():
                self._sightings.setdefault(case, _Sightings(report)).add(ending, self._order)

    @property
    def has_failed(self) -> bool:
        return any(result.exit_status(strict=self._settings.strict) for result in self.failures())

    def failures(self) -> list[CaseResult]:
        """Return a result for each finding and then for unclean exits, known failures included."""
        with self._lock:
            results = [self._failure(case, seen) for case, seen in self._sightings.items()]
        return sorted(results, key=lambda result: result.case == CLEAN_EXIT)

    def settle(self, passes: Sequence[CaseResult]) -> list[CaseResult]:
        """Return the failures, and each of `passes` whose rule has no failure."""
        failures = self.failures()
        failed_rules = {result.case.rule for result in failures}
        return failures + [result for result in passes if result.case.rule not in failed_rules]

    def _failure(self, case: Case, sightings: _Sightings) -> CaseResult:
        report, first = sightings.report, sightings.examples[0]
        result = _finding_result(report, sightings) if report else _exit_result(first, sightings)
        is_mixed = len(self._settings.implementations) > 1
        return replace(
            result,
            outcome="known-failure" if self._settings.is_known_failure(case) else "fail",
            at_fault=sorted(sightings.implementations) if is_mixed else [],
            rerun=first.rerun or self._rerun(sightings.examples, case),
            met_in=tuple(example.origin for example in sightings.examples),
            needs_reuse=first.was_reused,
        )


def _finding_result(report: CheckerReport, sightings: _Sightings) -> CaseResult:
    expected, seen = "no report from a checker", f"{report.checker} reported this {sightings.where}"
    violation = Violation(Check.ALIVE, "wrong", expected, seen, log=report.text)
    return replace(failure_of(report.case, violation), diagnosis=report.finding)


def _exit_result(first: ProcessEnding, sightings: _Sightings) -> CaseResult:
    exited, lingered = Exited(first.lane, first.status), first.status is None
    kind: Kind = "hang" if lingered else "crash" if exited.signal else "wrong"
    expected = "an exit with status 0 after `close` and the end of the input"
    seen = f"it {'had to be killed' if lingered else exited} {sightings.where}"
    violation = Violation(Check.END, kind, expected, seen, log=first.log)
    diagnosis = _LINGERS if lingered else f"the adapter {exited} at the end of its input"
    return replace(failure_of(CLEAN_EXIT, violation), diagnosis=diagnosis)
