"""Decides whether something explains each rank's first error.

An error is *justified*, and breaks no rule, if the model allows it, a fault has ended one of the
rank's connections, or the call has waited for long enough. It is *excused* if it breaks only a
`should` rule. Either kind also explains the errors that it may have caused at a neighbour, and so
on. The coordinator is every worker's neighbour.

Errors are judged afterwards, since one may be reported before the neighbour's that caused it.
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
    """A rank's first failed call, not counting calls with a bad peer index."""

    rank: int
    start: float
    end: float
    # Faults, peers or a slow machine kept the call waiting this long. Deadlocks do not count.
    waited: float
    # This is reported if nothing explains the error. It is None if the model allows the error.
    violation: Violation | None
    # If the model excuses the error, this is the `should` rule that the error breaks.
    excuse: str | None = None


@dataclass
class History:
    """The errors of one world, and the faults that may explain them."""

    failures: list[Failure] = field(default_factory=list)
    # These map a rank to when a fault first ended one of its connections, or first stopped it.
    severed: dict[int, float] = field(default_factory=dict)
    stopped: dict[int, float] = field(default_factory=dict)

    def unexplained(self) -> Violation | None:
        """Return the first error that breaks a `must` rule, or else a `should` rule, or None."""
        unjustified = _not_explained_by(self.failures, self._is_justified)
        if inexcusable := _not_explained_by(unjustified, self._excuse):
            return inexcusable[0].violation
        for failure in unjustified:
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


def _not_explained_by(
    failures: list[Failure], has_own_reason: Callable[[Failure], object]
) -> list[Failure]:
    """Return the failures that have no reason of their own, and that no other failure explains.

    An explained failure in turn explains each failure that did not end before it began, if one of
    the two is the coordinator's.
    """
    explained = list(filter(has_own_reason, failures))
    # The list grows during the loop, so each explained failure is tried as a cause in turn.
    for cause in explained:
        explained += [
            failure
            for failure in failures
            if failure not in explained
            and 0 in (failure.rank, cause.rank)
            and cause.start <= failure.end
        ]
    return [failure for failure in failures if failure not in explained]
