"""Limits the time that a run spends on further hangs, once a hang has made the run fail."""

from typing import Any

from conformance.config.settings import Settings
from conformance.model.case import Case
from conformance.model.results import CaseResult
from conformance.runner.channels import tell

# Both limits are in timeouts. At the first, cases like those that hung are left out. At the
# second, all remaining cases are.
_SIMILAR_LEFT_OUT_AFTER = 4
_ALL_LEFT_OUT_AFTER = 12


class HangBudget:
    """Counts a run's hangs. With xdist, the controller relays each hang to every worker's copy."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._channels: list[Any] = []
        self._hangs: list[tuple[str, float]] = []

    def share_over(self, channel: Any) -> None:
        """Exchange hangs with the process at the other end of this channel.

        The callback runs in execnet's thread, so hangs are relayed even while the judge is busy.
        """
        self._channels.append(channel)
        channel.setcallback(lambda hang: self._add(hang, source=channel))

    def allows(self, case: Case) -> bool:
        spent = 0 if self._settings.every_hang else sum(timeouts for _, timeouts in self._hangs)
        if spent >= _SIMILAR_LEFT_OUT_AFTER and self._group(case) in dict(self._hangs):
            return False
        # In interop, every pairing needs a verdict, however much the other pairings hang.
        return spent < _ALL_LEFT_OUT_AFTER or self._settings.interop

    def charge(self, result: CaseResult) -> None:
        if result.kind == "hang" and result.exit_status(strict=self._settings.strict):
            self._add((self._group(result.case), result.seconds / self._settings.timeout))

    def _add(self, hang: tuple[str, float], source: Any = None) -> None:
        self._hangs.append(hang)
        tell([channel for channel in self._channels if channel is not source], hang)

    def _group(self, case: Case) -> str:
        """Return a key that is shared by the cases that would hang for the same reason."""
        return f"{case.variant if self._settings.interop else case.rule.id}/{case.role}"
