"""The time that a run may spend on hangs once one of them has made it fail."""

from typing import Any

from conformance.model.case import Case
from conformance.model.results import CaseResult
from conformance.runner.settings import Settings

# In timeouts: first the cases like those that hung are left out, and then all of them.
_SIMILAR_LEFT_OUT_AFTER = 4
_ALL_LEFT_OUT_AFTER = 12


class HangBudget:
    """A run has one. An xdist worker's passes its questions to the controller's."""

    def __init__(self, settings: Settings, controller: Any = None) -> None:
        self._settings = settings
        self._controller = controller
        self._hangs: list[tuple[str, float]] = []

    def allows(self, case: Case) -> bool:
        return self._settings.every_hang or self._ask(self._group(case), 0.0)

    def charge(self, result: CaseResult) -> None:
        if result.kind == "hang" and result.exit_status(strict=self._settings.strict):
            self._ask(self._group(result.case), result.seconds / self._settings.timeout)

    def serve(self, worker: Any) -> None:
        """Answer on this execnet channel, from its own thread, even while a diagnosis runs."""
        worker.setcallback(lambda question: worker.send(self._ask(*question)))

    def _ask(self, group: str, timeouts_hung: float) -> bool:
        """Add a hang, if there was one, and say whether this group's cases may still run."""
        if self._controller:
            self._controller.send((group, timeouts_hung))
            return bool(self._controller.receive())
        if timeouts_hung:
            self._hangs.append((group, timeouts_hung))
        spent = sum(timeouts for _, timeouts in self._hangs)
        if spent >= _SIMILAR_LEFT_OUT_AFTER and group in dict(self._hangs):
            return False
        # Every cell of a matrix needs its verdict, whatever hangs in the others.
        return spent < _ALL_LEFT_OUT_AFTER or self._settings.interop

    def _group(self, case: Case) -> str:
        """What the cases that would hang for the same reason have in common."""
        return f"{case.variant if self._settings.interop else case.rule.id}/{case.role}"
