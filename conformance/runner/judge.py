"""Turns trials into results, by finding each failure's cause and trigger.

The judge may run experiments on the port, and keeps their outcomes for later failures.

The two *whole-run cases* check that no checker reports a fault and that every adapter exits
cleanly. Any process of the run can fail them, so their passes are held back until the end.
"""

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
        """Experiments reuse the processes in `spares`, and call `alarm`, which may cancel them."""
        self.hang_budget = HangBudget(settings)
        self.on_result: Callable[[CaseResult], None] = lambda result: None
        self.endings = EndingJudge(
            settings, settings.rerun_for_endings, lambda origin: self._places.get(origin, 0)
        )
        self._settings = settings
        self._concluded: set[Case] = set()
        self._held_passes: list[CaseResult] = []
        self._blame = Blame(settings)
        self._experiments = {
            port.name: Experiments(port, settings.timeout, spares, alarm)
            for port in settings.implementations
        }
        self._seconds_searched: defaultdict[str, float] = defaultdict(float)

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        """Map each case id to its place in the running order, where simple cases come first."""
        return {case.id: place for place, case in enumerate(cases_of(self._settings))}

    def conclude(self, trial: Trial) -> CaseResult:
        """Explain a trial, and pass its result to `on_result` unless it must be held."""
        result = self.explain(trial)
        self._concluded.add(result.case)
        if result.case in WHOLE_RUN_CASES and result.outcome == "pass":
            self._held_passes.append(result)
        else:
            self.on_result(result)
        return result

    def whole_run_results(self) -> list[CaseResult]:
        """Return the results about findings and exits. Call this once every process has ended."""
        settings = self._settings
        # A whole-run case that did not pass when it ran was reported then, and is not repeated.
        done = self._concluded - {result.case for result in self._held_passes}
        results = [
            result for result in self.endings.settle(self._held_passes) if result.case not in done
        ]
        # Only a complete run can show that a listed failure has gone.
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
            passed_though_listed(result, settings)
            if result.outcome == "pass" and settings.is_known_failure(result.case)
            else result
            for result in results
        ] + [passed_though_listed(result, settings) for result in vanished]

    def explain(self, trial: Trial) -> CaseResult:
        result = trial.result
        if trial.violation:
            try:
                # The evidence may hold any bits, and numpy would warn of signalling NaNs.
                with np.errstate(all="ignore"):
                    result = self._explain(result, trial.violation)
            except Exception:
                # A bug in the diagnosis must not change the case's outcome.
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
        # Under --debug, a second adapter might wait for a debugger, or need the same debug port.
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
            # The scenario has named a rule. A diagnosis may change the rule, but not its level.
            is_same_level = broken and broken.level == result.rule.level
            return replace(result, broken_rule=broken) if is_same_level else result
        # A failure is not blamed on another rule if that turns a `must` into a `should`. Nor is
        # it in interop, which may have no case of the other rule.
        is_weaker = broken and (broken.level, case.rule.level) == ("should", "must")
        if broken is None or is_weaker or self._settings.interop:
            return result
        if broken == case.rule:
            return replace(result, in_setup=False)
        return replace(result, other_rule=broken)


def _drafts(evidence: Evidence) -> tuple[str, ...]:
    """Return scenarios that may reproduce the failure, with those of a simpler failure first."""
    violation = evidence.violation
    if played := violation.scenario or violation.draft:
        return (played,)
    sources = filter(None, [simpler_failure(evidence), evidence])
    return tuple(text_of(draft) for source in sources for draft in drafts_of(source))
