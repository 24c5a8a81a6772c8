"""Whether each rank's first error has something that explains it.

This is judged afterwards: a rank's error may be reported before the neighbour's that caused it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from conformance.model.violation import Violation
from conformance.scenario.model import PROPER_DEADLINE, SHORTEST_DEADLINE
from conformance.spec.rules import RULES

STOP_RULE = "process.stop-and-continue"
DEADLINE_RULE = "deadline.default"


@dataclass(frozen=True, eq=False)
class Failure:
    """A rank's first call that did not succeed."""

    rank: int
    start: float
    end: float
    # How long faults, peers or a slow machine kept it waiting. A deadlock does not count.
    waited: float
    # What to report if nothing explains it. None if the model allows the error.
    violation: Violation | None
    # The `should` rule that it breaks, if the model holds it against no `must` rule.
    excuse: str | None = None


@dataclass
class History:
    failures: list[Failure] = field(default_factory=list)
    # By rank: when it first lost a connection to a fault, and when it was first stopped.
    severed: dict[int, float] = field(default_factory=dict)
    stopped: dict[int, float] = field(default_factory=dict)

    def unexplained(self) -> Violation | None:
        """The error to report, with the `should` rule if that is all that it breaks."""
        left = _without(self.failures, self._is_justified)
        if inexcusable := _without(left, self._excuse):
            return inexcusable[0].violation
        for failure in left:
            if failure.violation and (rule := self._excuse(failure)):
                return replace(failure.violation, rule=RULES[rule])
        return None

    def _is_justified(self, failure: Failure) -> bool:
        was_severed = self.severed.get(failure.rank, float("inf")) <= failure.end
        return was_severed or not failure.violation or failure.waited >= PROPER_DEADLINE

    def _excuse(self, failure: Failure) -> str | None:
        if failure.excuse:
            return failure.excuse
        if failure.waited >= SHORTEST_DEADLINE:
            return DEADLINE_RULE
        was_stopped = self.stopped.get(failure.rank, float("inf")) <= failure.end
        return STOP_RULE if was_stopped else None


def _without(failures: list[Failure], is_cause: Callable[[Failure], object]) -> list[Failure]:
    """Return the failures that are no cause, and that no neighbour's failure explains."""
    explained = list(filter(is_cause, failures))
    for cause in explained:
        explained += [
            failure
            for failure in failures
            if failure not in explained
            and 0 in (failure.rank, cause.rank)
            and cause.start <= failure.end
        ]
    return [failure for failure in failures if failure not in explained]
