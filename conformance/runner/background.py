"""The cases that may wait for long. They run side by side, in a process beside the session.

The session's own item for such a case only collects its trial.
"""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from conformance.cases.registry import is_drawn, is_hold
from conformance.config.settings import Settings
from conformance.model.case import Case
from conformance.model.ending import ProcessEnding
from conformance.model.errors import NoVerdictError
from conformance.model.results import CaseResult
from conformance.runner.channels import packed, tell, unpacked
from conformance.runner.helper import Helper
from conformance.runner.trial import Trial


def for_the_background(cases: list[Case], settings: Settings, stops_early: bool) -> list[Case]:
    """The holds, the cases that an ordinary port may hang in, and those that load Hypothesis."""

    def may_wait(case: Case) -> bool:
        if is_hold(case):
            return True
        # A log that is shown comes from one case at a time.
        if settings.shows_log:
            return False
        if is_drawn(case) and not stops_early:
            return True
        would_stop_the_run = settings.strict and stops_early
        return settings.lists(case) or (case.rule.level == "should" and not would_stop_the_run)

    chosen = [] if settings.interop or settings.refusal else list(filter(may_wait, cases))
    # One case has no other to overlap with. So a debugged case stays where Enter arrives.
    return chosen if len(chosen) > 1 else []


class BackgroundTrials:
    """The trials that have come in. With xdist, the controller tells every worker of each."""

    def __init__(self) -> None:
        # The controller alone decides which cases these are, before any item runs.
        self.case_ids: set[str] = set()
        self._trials: dict[Case, Trial] = {}
        self._channels: list[Any] = []
        self._changed = threading.Condition()

    def pass_on_over(self, channel: Any) -> None:
        with self._changed:
            self._channels.append(channel)
            for news in (self.case_ids, *map(_outcome_of, self._trials.values())):
                tell([channel], news)

    def receive_over(self, channel: Any) -> None:
        def receive(news: set[str] | str) -> None:
            if isinstance(news, set):
                self.expect(news)
            else:
                self.add(unpacked(news))

        channel.setcallback(receive)

    def expect(self, case_ids: set[str]) -> None:
        with self._changed:
            self.case_ids = case_ids
            tell(self._channels, case_ids)

    def add(self, trial: Trial) -> None:
        with self._changed:
            self._trials[trial.result.case] = trial
            if self._channels:
                tell(self._channels, _outcome_of(trial))
            self._changed.notify_all()

    def wait_for(self, case: Case) -> Trial:
        with self._changed:
            self._changed.wait_for(lambda: case in self._trials)
            return self._trials[case]

    def with_evidence(self, reported: Trial) -> Trial:
        """The whole of a trial that an item has reported."""
        return self._trials.get(reported.result.case, reported)


def _outcome_of(trial: Trial) -> str:
    """The evidence can be large, and only the controller needs it."""
    return packed(Trial(replace(trial.result, events=(), log="")))


class BackgroundProcess:
    """The session's end of that process, which stops when its input is closed."""

    def __init__(
        self,
        cases: list[Case],
        settings: Settings,
        workers: int,
        trials: BackgroundTrials,
        on_bad_end: Callable[[ProcessEnding], None],
    ) -> None:
        self._on_bad_end, self._trials, self._unfinished = on_bad_end, trials, set(cases)
        case_ids = [case.id for case in cases]
        trials.expect(set(case_ids))
        orders = [replace(settings, case_ids=case_ids).to_json(), workers]
        module = "conformance.runner.background_process"
        self._helper = Helper(module, orders, self._hear, self._fail_unfinished)

    def stop(self) -> None:
        self._helper.stop()

    def finish(self) -> None:
        """Wait until it has told how each of its adapters ended."""
        if (status := self._helper.stop()) and not self._unfinished:
            raise NoVerdictError(f"the background process ended with status {status}")

    def _hear(self, news: Trial | ProcessEnding) -> None:
        if isinstance(news, Trial):
            self._unfinished.remove(news.result.case)
            self._trials.add(news)
        else:
            self._on_bad_end(news)

    def _fail_unfinished(self, status: int) -> None:
        message = f"the background process ended with status {status}"
        for case in self._unfinished:
            self._trials.add(Trial(CaseResult(case, "error", message=message)))
