"""Whether each error of an episode has a fault that explains it.

This is judged afterwards: a rank's error may be reported before the neighbour's that caused it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from conformance.model.violation import Violation

STOP_RULE = "process.stop-and-continue"
DEADLINE_RULE = "deadline.default"
# A port may give up after the first, and should not before the second.
_SHORTEST_DEADLINE = 1.2
_PROPER_DEADLINE = 10


@dataclass(frozen=True, eq=False)
class Failure:
    """A rank's first call that did not succeed."""

    rank: int
    start: float
    end: float
    # How long faults, peers or a slow machine kept it waiting. A deadlock does not count.
    waited: float
    is_mismatch: bool
    # What to report if nothing explains it.
    violation: Violation


@dataclass
class History:
    failures: list[Failure] = field(default_factory=list)
    # By rank: when it first lost a connection to a fault, and when it was first stopped.
    severed: dict[int, float] = field(default_factory=dict)
    stopped: dict[int, float] = field(default_factory=dict)

    def unexplained(self) -> tuple[Failure, str | None] | None:
        """The error to report, and the `should` rule if that is all that it breaks."""
        left = _without(self.failures, self._is_justified)
        if inexcusable := _without(left, self._excuse):
            return inexcusable[0], None
        return next(((it, rule) for it in left if (rule := self._excuse(it))), None)

    def _is_justified(self, it: Failure) -> bool:
        was_severed = it.rank in self.severed and self.severed[it.rank] <= it.end
        return was_severed or it.is_mismatch or it.waited >= _PROPER_DEADLINE

    def _excuse(self, it: Failure) -> str | None:
        if it.waited >= _SHORTEST_DEADLINE:
            return DEADLINE_RULE
        return STOP_RULE if it.rank in self.stopped and self.stopped[it.rank] <= it.end else None


def _without(failures: list[Failure], is_cause: Callable[[Failure], object]) -> list[Failure]:
    """Those that are no cause, and do not follow from one. A rank that fails hangs up."""
    explained = [it for it in failures if is_cause(it)]
    for cause in explained:
        explained += [
            it
            for it in failures
            if it not in explained and 0 in (it.rank, cause.rank) and cause.start <= it.end
        ]
    return [it for it in failures if it not in explained]
