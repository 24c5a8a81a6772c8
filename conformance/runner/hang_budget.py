"""The time that a run may spend on hangs once one of them has made it fail."""

from typing import Any

from conformance.config.settings import Settings
from conformance.model.case import Case
from conformance.model.results import CaseResult
from conformance.runner.channels import tell

# In timeouts: first the cases like those that hung are left out, and then all of them.
_SIMILAR_LEFT_OUT_AFTER = 4
_ALL_LEFT_OUT_AFTER = 12


class HangBudget:
    """A run has one. With xdist, the controller passes each hang on to every worker's copy."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._channels: list[Any] = []
        self._hangs: list[tuple[str, float]] = []

    def share_over(self, channel: Any) -> None:
        """An execnet channel has its own thread, so hangs get through while a diagnosis runs."""
        self._channels.append(channel)
        channel.setcallback(lambda hang: self._add(hang, source=channel))

    def allows(self, case: Case) -> bool:
        spent = 0 if self._settings.every_hang else sum(timeouts for _, timeouts in self._hangs)
        if spent >= _SIMILAR_LEFT_OUT_AFTER and self._group(case) in dict(self._hangs):
            return False
        # Every cell of a matrix needs its verdict, whatever hangs in the others.
        return spent < _ALL_LEFT_OUT_AFTER or self._settings.interop

    def charge(self, result: CaseResult) -> None:
        if result.kind == "hang" and result.exit_status(strict=self._settings.strict):
            self._add((self._group(result.case), result.seconds / self._settings.timeout))

    def _add(self, hang: tuple[str, float], source: Any = None) -> None:
        self._hangs.append(hang)
        tell([channel for channel in self._channels if channel is not source], hang)

    def _group(self, case: Case) -> str:
        """What the cases that would hang for the same reason have in common."""
        return f"{case.variant if self._settings.interop else case.rule.id}/{case.role}"
