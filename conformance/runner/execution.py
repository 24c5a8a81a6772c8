"""Carrying out a plan, so that the first failure is of the most basic rule that is broken."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from conformance.model.case import Case
from conformance.model.ending import CLEAN_EXIT, FINDING_ROLE, NO_CHECKER_REPORT
from conformance.model.errors import NoVerdictError
from conformance.model.results import CaseResult, Run
from conformance.runner.judge import Judge
from conformance.runner.planning import Plan, cases_of
from conformance.runner.session import run_session
from conformance.scenario.verdicts import reach_words
from conformance.system.cores import useful_workers

_CASES_WORTH_A_WORKER = 60


@dataclass(frozen=True)
class Scheduling:
    stop_at_first: bool = False
    # xdist's -n and --tx.
    workers: str | None = None
    hosts: Sequence[str] = ()

    def pytest_flags(self, selected: int) -> list[str]:
        flags = ["-x"] if self.stop_at_first else []
        if self.hosts:
            return [*flags, "--dist=load", *(f"--tx={spec}" for spec in self.hosts)]
        # Workers take a second to start, and would run past the first failure.
        workers = min(useful_workers(), selected // _CASES_WORTH_A_WORKER)
        default = workers if workers > 1 and not self.stop_at_first else 0
        # With longer queues, one worker would be left with the last long cases.
        return [*flags, "-n", self.workers or str(default), "--maxschedchunk=1"]


def execute(
    plan: Plan, scheduling: Scheduling, run: Run, on_result: Callable[[CaseResult], None]
) -> None:
    """Add the results to `run` as they come, so that it has them after an interrupt too."""

    def record(result: CaseResult) -> None:
        run.results.append(result)
        on_result(result)

    selected = [case for case in cases_of(plan.settings) if plan.settings.selects(case)]
    judge = Judge(plan.settings)
    judge.on_result = record
    is_settled = False
    try:
        run_session(plan, judge, scheduling.pytest_flags(len(selected)))
        if scheduling.stop_at_first and (cases := _cases_of_blamed_rule(run, selected)):
            # Had these run earlier, the run would have stopped at one of them instead.
            blocked = [result for result in run.results if run.gates(result) and result.other_rule]
            run_session(_narrowed(plan, cases), judge, scheduling.pytest_flags(len(cases)))
            if any(run.gates(it) and it.case in cases and it.is_of_own_rule for it in run.results):
                run.results = [result for result in run.results if result not in blocked]
        is_settled = True
    finally:
        # After an interrupt some processes have yet to end, so no pass can be given for them.
        for result in judge.whole_run_results() if is_settled else judge.endings.failures():
            record(result)
        run.results = in_order_of_blame(run.results, selected)
        generated = (it.pairs for it in run.results if it.case.variant.startswith("generated"))
        if pairs := frozenset().union(*generated):
            run.remarks.append(reach_words(pairs))
        extra = _extra_results(run, selected)
        run.total, run.selected = run.total + extra, len(selected) + extra
    if len(run.results) < run.selected and run.exit_status == 0:
        raise NoVerdictError(f"only {len(run.results)} of {run.selected} cases were run")


def _extra_results(run: Run, selected: list[Case]) -> int:
    """Findings and an unclean exit come under any selection. Findings replace their rule's case."""
    unselected = {result.case for result in run.results}.difference(selected)
    has_finding = any(case.role == FINDING_ROLE for case in unselected)
    has_own_result = any(result.case == NO_CHECKER_REPORT for result in run.results)
    return len(unselected) - (has_finding and NO_CHECKER_REPORT in selected and not has_own_result)


def in_order_of_blame(results: list[CaseResult], selected: list[Case]) -> list[CaseResult]:
    """In running order, except that a rule's own failure precedes those that it caused."""
    # A checker's finding is in no selection, and comes before all that it may have caused.
    places = defaultdict(lambda: -1, {CLEAN_EXIT: len(selected)})
    places.update({case: place for place, case in enumerate(selected)})
    results = sorted(results, key=lambda result: places[result.case])
    # A rule that passes all its cases is not to blame, whatever a cause suggests.
    cleared = {it.case.rule for it in results} - {it.case.rule for it in results if it.kind}
    results = [replace(it, other_rule=None) if it.other_rule in cleared else it for it in results]
    first_blamed = {it.other_rule: places[it.case] for it in reversed(results)}

    def position(result: CaseResult) -> tuple[int, bool]:
        own = places[result.case]
        if result.kind and result.is_of_own_rule:
            return min(own, first_blamed.get(result.case.rule, own)), False
        return own, True

    return sorted(results, key=position)


def _cases_of_blamed_rule(run: Run, selected: list[Case]) -> list[Case]:
    blamed = next((result.other_rule for result in run.results if run.gates(result)), None)
    done = {NO_CHECKER_REPORT, *(result.case for result in run.results)}
    return [case for case in selected if case.rule == blamed and case not in done]


def _narrowed(plan: Plan, cases: list[Case]) -> Plan:
    globs = [case.id for case in cases]
    settings, unbuilt = (replace(it, case_globs=globs) for it in (plan.settings, plan.unbuilt))
    return replace(plan, settings=settings, unbuilt=unbuilt)
