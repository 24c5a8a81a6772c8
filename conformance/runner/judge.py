"""Explaining each failure. A judge makes no experiment twice."""

import functools
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from conformance.config.known_failures import vanished_findings
from conformance.config.settings import Settings
from conformance.diagnosis.diagnose import diagnose, diagnose_without_experiments
from conformance.diagnosis.evidence import Evidence
from conformance.diagnosis.experiments import Experiments
from conformance.diagnosis.simpler import simpler_failure
from conformance.diagnosis.transcribing import drafts_of
from conformance.diagnosis.trigger import find_trigger
from conformance.model.case import Case
from conformance.model.ending import (
    FINDING_PREFIX,
    FINDING_ROLE,
    NO_CHECKER_REPORT,
    WHOLE_RUN_CASES,
)
from conformance.model.results import CaseResult
from conformance.model.violation import Violation
from conformance.runner.ending_judge import EndingJudge
from conformance.runner.hang_budget import HangBudget
from conformance.runner.interop.blame import Blame
from conformance.runner.planning import cases_of
from conformance.runner.trial import Trial, passed_though_listed
from conformance.scenario.printing import text_of
from conformance.system.spares import Spares


class Judge:
    def __init__(
        self,
        settings: Settings,
        spares: Spares | None = None,
        alarm: Callable[[], None] = lambda: None,
    ) -> None:
        """The last two are for its experiments."""
        self.hang_budget = HangBudget(settings)
        self.on_result: Callable[[CaseResult], None] = lambda result: None
        self.endings = EndingJudge(
            settings, settings.rerun_for_endings, lambda it: self._places.get(it, 0)
        )
        self._settings = settings
        self._concluded: set[Case] = set()
        # The results of WHOLE_RUN_CASES, until every process has ended.
        self._held: list[CaseResult] = []
        self._blame = Blame(settings)
        self._experiments = {
            it.name: Experiments(it, settings.timeout, spares, alarm)
            for it in settings.implementations
        }
        self._seconds_searched: defaultdict[str, float] = defaultdict(float)

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        """In running order, which has the simplest cases first."""
        return {case.id: place for place, case in enumerate(cases_of(self._settings))}

    def conclude(self, trial: Trial) -> CaseResult:
        result = self.explain(trial)
        self._concluded.add(result.case)
        if result.case in WHOLE_RUN_CASES and result.outcome == "pass":
            self._held.append(result)
        else:
            self.on_result(result)
        return result

    def whole_run_results(self) -> list[CaseResult]:
        """Call it once every process has ended. Only a complete run shows a list to be stale."""
        settings, held = self._settings, {result.case for result in self._held}
        # A case that has failed by itself has its result already.
        done = self._concluded - held
        results = [it for it in self.endings.settle(self._held) if it.case not in done]
        if not settings.known_failures or len(self._concluded) < len(cases_of(settings)):
            return results
        vanished = [
            CaseResult(
                Case(NO_CHECKER_REPORT.rule, FINDING_ROLE, glob.removeprefix(FINDING_PREFIX)),
                "pass",
            )
            for glob in vanished_findings(settings.known_failures, results)
        ]
        return [
            passed_though_listed(it, settings)
            if it.outcome == "pass" and settings.lists(it.case)
            else it
            for it in results
        ] + [passed_though_listed(it, settings) for it in vanished]

    def explain(self, trial: Trial) -> CaseResult:
        result = trial.result
        if trial.violation:
            try:
                # The evidence may hold any bits, signalling NaNs included.
                with np.errstate(all="ignore"):
                    result = self._explain(result, trial.violation)
            except Exception:
                # The outcome stands, explained or not.
                trouble = f"the diagnosis itself failed:\n{traceback.format_exc()}"
                result = replace(result, log=f"{result.log}\n{trouble}".strip())
        return result

    def _explain(self, result: CaseResult, violation: Violation) -> CaseResult:
        case, suspects = result.case, list(self._experiments)
        if self._settings.interop:
            sides = self._blame.sides_at_fault(case)
            result = replace(result, at_fault=[f"{name} as {role}" for name, role in sides])
            suspects = list(dict.fromkeys(name for name, _ in sides))
        experiments = self._experiments[(suspects or list(self._experiments))[0]]
        evidence = Evidence(violation, experiments, result.rule.id)
        # Under a debugger, another process might wait for ever, or want the debugger's port.
        can_experiment = len(suspects) == 1 and not self._settings.debug
        diagnosis = (diagnose if can_experiment else diagnose_without_experiments)(evidence)
        result = replace(result, diagnosis=diagnosis.text if diagnosis else None)
        broken = diagnosis.rule if diagnosis else None
        if can_experiment and result.outcome == "fail":
            start, cause = time.monotonic(), result.title
            seconds = self._settings.trigger_seconds - self._seconds_searched[cause]
            if trigger := find_trigger(evidence, diagnosis, seconds):
                result, broken = replace(result, trigger=trigger.text), broken or trigger.rule
            self._seconds_searched[cause] += time.monotonic() - start
        if self._settings.saves_failures and can_experiment and result.outcome == "fail":
            result = replace(result, drafts=_drafts(evidence))
        if result.broken_rule:
            is_same_level = broken and broken.level == result.rule.level
            return replace(result, broken_rule=broken) if is_same_level else result
        # A `must` case relies on no `should` rule, and interop has cases of only a few rules.
        is_weaker = broken and (broken.level, case.rule.level) == ("should", "must")
        if broken is None or is_weaker or self._settings.interop:
            return result
        if broken == case.rule:
            return replace(result, in_setup=False)
        return replace(result, other_rule=broken)


def _drafts(evidence: Evidence) -> tuple[str, ...]:
    """A failure that a simpler experiment accounts for is saved as that experiment."""
    violation = evidence.violation
    if played := violation.scenario or violation.draft:
        return (played,)
    sources = filter(None, [simpler_failure(evidence), evidence])
    return tuple(text_of(draft) for source in sources for draft in drafts_of(source))
