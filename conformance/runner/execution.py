"""Runs a plan, and orders its results so that the most basic broken rule is reported first."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from conformance.model.case import Case
from conformance.model.ending import CLEAN_EXIT, FINDING_ROLE, NO_CHECKER_REPORT
from conformance.model.errors import NoVerdictError
from conformance.model.results import CaseResult, Run
from conformance.runner.judge import Judge
from conformance.runner.planning import Plan, selected_cases
from conformance.runner.session import run_session
from conformance.scenario.verdicts import reach_words
from conformance.system.cores import useful_workers

_CASES_WORTH_A_WORKER = 60


@dataclass(frozen=True)
class Scheduling:
    """How pytest runs the cases. The fields are the values of `-x`, `-n` and `--tx`."""

    stop_at_first: bool = False
    workers: str | None = None
    hosts: Sequence[str] = ()

    def pytest_flags(self, selected: int) -> list[str]:
        flags = ["-x"] if self.stop_at_first else []
        if self.hosts:
            return [*flags, "--dist=load", *(f"--tx={spec}" for spec in self.hosts)]
        # Workers take a second to start, and under -x they would run past the first failure.
        workers = min(useful_workers(), selected // _CASES_WORTH_A_WORKER)
        default = workers if workers > 1 and not self.stop_at_first else 0
        # Workers get one case at a time. In batches, the last slow cases would share a worker.
        return [*flags, "-n", self.workers or str(default), "--maxschedchunk=1"]


def execute(
    plan: Plan, scheduling: Scheduling, run: Run, on_result: Callable[[CaseResult], None]
) -> None:
    """Run the cases. Each result is added to `run` at once, so an interrupt loses none."""

    def record(result: CaseResult) -> None:
        run.results.append(result)
        on_result(result)

    selected = selected_cases(plan.settings)
    judge = Judge(plan.settings)
    judge.on_result = record
    is_settled = False
    try:
        run_session(plan, judge, scheduling.pytest_flags(len(selected)))
        if scheduling.stop_at_first and (cases := _cases_of_blamed_rule(run, selected)):
            # The failure is blamed on another rule, so that rule's cases run too. If one of
            # them fails, it replaces the failures that the rule has caused.
            blocked = [result for result in run.results if run.gates(result) and result.other_rule]
            run_session(_narrowed(plan, cases), judge, scheduling.pytest_flags(len(cases)))
            if any(
                run.gates(result) and result.case in cases and result.is_of_own_rule
                for result in run.results
            ):
                run.results = [result for result in run.results if result not in blocked]
        is_settled = True
    finally:
        # After an interrupt some processes are still running, so the whole-run cases cannot pass.
        for result in judge.whole_run_results() if is_settled else judge.endings.failures():
            record(result)
        run.results = in_order_of_blame(run.results, selected)
        generated = (
            result.pairs for result in run.results if result.case.variant.startswith("generated")
        )
        if pairs := frozenset().union(*generated):
            run.remarks.append(reach_words(pairs))
        extra = _extra_results(run, selected)
        run.total, run.selected = run.total + extra, len(selected) + extra
    if len(run.results) < run.selected and run.exit_status == 0:
        raise NoVerdictError(f"only {len(run.results)} of {run.selected} cases were run")


def _extra_results(run: Run, selected: list[Case]) -> int:
    """Return the number of results beyond the selected cases: findings and an unclean exit."""
    unselected = {result.case for result in run.results}.difference(selected)
    has_finding = any(case.role == FINDING_ROLE for case in unselected)
    has_own_result = any(result.case == NO_CHECKER_REPORT for result in run.results)
    if has_finding and NO_CHECKER_REPORT in selected and not has_own_result:
        # NO_CHECKER_REPORT was selected but has no result, so one finding counts as its result.
        return len(unselected) - 1
    return len(unselected)


def in_order_of_blame(results: list[CaseResult], selected: list[Case]) -> list[CaseResult]:
    """Sort results in running order, but put a rule's own failure before the failures it caused."""
    # A checker's finding is never in `selected`. It goes first, as it may have caused the rest.
    places = defaultdict(lambda: -1, {CLEAN_EXIT: len(selected)})
    places.update({case: place for place, case in enumerate(selected)})
    results = sorted(results, key=lambda result: places[result.case])
    # A rule that passes all its cases is not to blame, whatever a cause suggests.
    failed_rules = {result.case.rule for result in results if result.kind}
    cleared = {result.case.rule for result in results} - failed_rules
    results = [
        replace(result, other_rule=None) if result.other_rule in cleared else result
        for result in results
    ]
    first_blamed = {result.other_rule: places[result.case] for result in reversed(results)}

    def position(result: CaseResult) -> tuple[int, bool]:
        place = places[result.case]
        if result.kind and result.is_of_own_rule:
            return min(place, first_blamed.get(result.case.rule, place)), False
        return place, True

    return sorted(results, key=position)


def _cases_of_blamed_rule(run: Run, selected: list[Case]) -> list[Case]:
    """If the first failure is blamed on another rule, return that rule's remaining cases."""
    blamed = next((result.other_rule for result in run.results if run.gates(result)), None)
    done = {NO_CHECKER_REPORT, *(result.case for result in run.results)}
    return [case for case in selected if case.rule == blamed and case not in done]


def _narrowed(plan: Plan, cases: list[Case]) -> Plan:
    globs = [case.id for case in cases]
    return replace(
        plan,
        settings=replace(plan.settings, case_globs=globs),
        unbuilt=replace(plan.unbuilt, case_globs=globs),
    )
