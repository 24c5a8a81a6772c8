"""Runs the suite against a mutant, and checks the first failure against the mutant's labels.

A mutant is either a *fault*, labelled with the rule, cause and trigger that the suite must report,
or a *legal* port, which has no rule and must pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from conformance.config.settings import Settings
from conformance.implementations.mutants.registry import Mutant
from conformance.model.errors import NoVerdictError
from conformance.model.results import CaseResult, Run
from conformance.runner.execution import Scheduling, execute
from conformance.runner.planning import make_plan
from conformance.spec.rules import RULES

# At least these shares of all faults must be explained. The floors hold even if a mutant's labels
# are edited to match a worse result.
LEAST_WITH_CAUSE = 0.85
LEAST_WITH_CAUSE_OR_TRIGGER = 0.975
# A fault gets a short timeout, since its hang is expected. A legal port gets the usual timeout.
_FAULT_TIMEOUT = 3.0
_SLOWEST_RULE = "history.long-life"
# The limit is generous, so that a busy machine cannot cut a search short and fail the gate.
_SEARCH_SECONDS = 120.0


@dataclass(frozen=True)
class Score:
    mutant: Mutant
    first_failure: CaseResult | None
    is_whole_run: bool

    @property
    def has_right_rule(self) -> bool:
        """True if the first failure is of the mutant's rule, or if a legal port had no failure."""
        first = self.first_failure
        return (first.case.rule.id if first else None) == self.mutant.rule

    @property
    def cause(self) -> str | None:
        return self.first_failure.diagnosis if self.first_failure else None

    @property
    def trigger(self) -> str | None:
        return self.first_failure.trigger if self.first_failure else None

    @property
    def is_right(self) -> bool:
        has_right_trigger = self.mutant.trigger in (None, self.trigger)
        return self.has_right_rule and self.cause == self.mutant.cause and has_right_trigger


def score(mutant: Mutant, *, whole_run: bool) -> Score:
    """Run the suite against a mutant until the first failure.

    With `whole_run`, a fault meets every case and a legal port every `must` case. Without it, a
    fault meets only its own rule's cases, and a legal port skips the slowest rule.
    """
    members = [mutant.implementation]
    if mutant.rule is None:
        musts = [rule.id for rule in RULES.values() if rule.level == "must"]
        globs = [rule_id for rule_id in musts if whole_run or rule_id != _SLOWEST_RULE]
        settings = Settings(members, case_globs=globs)
    else:
        globs = [] if whole_run else [mutant.rule]
        settings = Settings(
            members,
            strict=True,
            case_globs=globs,
            timeout=_FAULT_TIMEOUT,
            trigger_seconds=_SEARCH_SECONDS,
            shrink_seconds=_SEARCH_SECONDS,
        )
    run = Run(mutant.name, strict=settings.strict)
    execute(make_plan(settings, None, print), Scheduling(stop_at_first=True), run, lambda _: None)
    first = next(filter(run.gates, run.results), None)
    if first and first.outcome == "error":
        raise NoVerdictError(f"the run of {mutant.name} gave no verdict", "", first.log)
    return Score(mutant, first, whole_run)


def shortfalls(scores: Sequence[Score]) -> list[str]:
    """Return a message for each rule that caught no fault, and for each share that is too low."""
    faults = [scored for scored in scores if scored.mutant.rule]
    with_cause = sum(bool(fault.cause) for fault in faults)
    explained = sum(bool(fault.cause or fault.trigger) for fault in faults)
    caught = {fault.mutant.rule for fault in faults if fault.has_right_rule}
    found = [f"no fault was caught by {rule}" for rule in RULES if rule not in caught]
    if with_cause < LEAST_WITH_CAUSE * len(faults):
        found.append(f"under {LEAST_WITH_CAUSE:.0%} of the faults got a cause")
    if explained < LEAST_WITH_CAUSE_OR_TRIGGER * len(faults):
        found.append(
            f"under {LEAST_WITH_CAUSE_OR_TRIGGER:.1%} of the faults got a cause or a trigger"
        )
    return found
