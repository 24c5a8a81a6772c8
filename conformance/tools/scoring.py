"""Running the suite against a mutant as a user would, and marking its first failure."""

from collections.abc import Sequence
from dataclasses import dataclass

from conformance.config.settings import Settings
from conformance.implementations.mutants.registry import Mutant
from conformance.model.errors import NoVerdictError
from conformance.model.results import CaseResult, Run
from conformance.runner.execution import Scheduling, execute
from conformance.runner.planning import make_plan
from conformance.spec.rules import RULES

# Shares of all the faults. They hold even if a mutant's label is changed to what the suite says.
LEAST_WITH_CAUSE = 0.85
LEAST_WITH_CAUSE_OR_TRIGGER = 0.975
# A planted hang need not be waited out in full, and a legal port gets the usual time.
_FAULT_TIMEOUT = 3.0
_SLOWEST_RULE = "history.long-life"
# A busy machine must not cut a search short, and so fail the gate.
_SEARCH_SECONDS = 120.0


@dataclass(frozen=True)
class Score:
    mutant: Mutant
    first_failure: CaseResult | None
    is_whole_run: bool

    @property
    def has_right_rule(self) -> bool:
        """A legal port has no rule, and must have no failure."""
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
    """Short of a whole run, a fault meets its own rule, and a legal port all but the slowest."""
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
    """What a full set of scores lacks, beyond the mutants that are marked wrong."""
    faults = [it for it in scores if it.mutant.rule]
    with_cause = sum(bool(it.cause) for it in faults)
    explained = sum(bool(it.cause or it.trigger) for it in faults)
    caught = {it.mutant.rule for it in faults if it.has_right_rule}
    found = [f"no fault was caught by {rule}" for rule in RULES if rule not in caught]
    if with_cause < LEAST_WITH_CAUSE * len(faults):
        found.append(f"under {LEAST_WITH_CAUSE:.0%} of the faults got a cause")
    if explained < LEAST_WITH_CAUSE_OR_TRIGGER * len(faults):
        found.append(
            f"under {LEAST_WITH_CAUSE_OR_TRIGGER:.1%} of the faults got a cause or a trigger"
        )
    return found
