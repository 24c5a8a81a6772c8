"""Explaining each failure. A judge makes no experiment twice."""

import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from conformance.diagnosis.diagnose import diagnose, diagnose_without_experiments
from conformance.diagnosis.evidence import Evidence
from conformance.diagnosis.experiments import Experiments
from conformance.diagnosis.trigger import find_trigger
from conformance.model.results import CaseResult
from conformance.model.violation import Violation
from conformance.runner.hang_budget import HangBudget
from conformance.runner.interop.blame import Blame
from conformance.runner.settings import Settings
from conformance.runner.trial import Trial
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
        self._settings = settings
        self._blame = Blame(settings)
        self._experiments = {
            it.name: Experiments(it, settings.timeout, spares, alarm)
            for it in settings.implementations
        }
        self._seconds_searched: defaultdict[str, float] = defaultdict(float)

    def conclude(self, trial: Trial) -> CaseResult:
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
        self.on_result(result)
        return result

    def _explain(self, result: CaseResult, violation: Violation) -> CaseResult:
        case, suspects = result.case, list(self._experiments)
        if self._settings.interop:
            sides = self._blame.sides_at_fault(case)
            result = replace(result, at_fault=[f"{name} as {role}" for name, role in sides])
            suspects = list(dict.fromkeys(name for name, _ in sides))
        experiments = self._experiments[(suspects or list(self._experiments))[0]]
        evidence = Evidence(violation, experiments, case.rule.id)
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
        # A `must` case relies on no `should` rule, and interop has cases of only a few rules.
        is_weaker = broken and (broken.level, case.rule.level) == ("should", "must")
        if broken is None or is_weaker or self._settings.interop:
            return result
        if broken == case.rule:
            return replace(result, in_setup=False)
        return replace(result, other_rule=broken)
