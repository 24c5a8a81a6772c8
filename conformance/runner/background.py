"""The pytest session's side of the background process, which runs waiting cases side by side.

The background process sends each trial to the controller, which passes it on to the xdist
workers. The pytest item of a background case only waits for its trial.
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


def background_cases(cases: list[Case], settings: Settings, stops_early: bool) -> list[Case]:
    """Return the cases that run in the background process.

    They are the holds (cases with a long pause), the cases that load Hypothesis, and the cases in
    which an acceptable port may hang: known failures and the cases of `should` rules.
    `stops_early` is true under `-x` or `--maxfail`.
    """

    def belongs_there(case: Case) -> bool:
        if is_hold(case):
            return True
        # With -s, the logs of overlapping cases would interleave.
        if settings.shows_log:
            return False
        if is_drawn(case) and not stops_early:
            return True
        would_stop_the_run = settings.strict and stops_early
        return settings.is_known_failure(case) or (
            case.rule.level == "should" and not would_stop_the_run
        )

    chosen = [] if settings.interop or settings.refusal else list(filter(belongs_there, cases))
    # A lone case has nothing to overlap with. This also keeps a case under --debug in the process
    # that reads the user's Enter key.
    return chosen if len(chosen) > 1 else []


class BackgroundTrials:
    """The background's finished trials. Each xdist worker has a copy that the controller feeds."""

    def __init__(self) -> None:
        # The controller decides which cases run in the background, before any item runs.
        self.case_ids: set[str] = set()
        self._trials: dict[Case, Trial] = {}
        self._channels: list[Any] = []
        self._changed = threading.Condition()

    def send_over(self, channel: Any) -> None:
        """Send the case ids and all past and future trials to one worker."""
        with self._changed:
            self._channels.append(channel)
            for news in (self.case_ids, *map(_without_evidence, self._trials.values())):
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
                tell(self._channels, _without_evidence(trial))
            self._changed.notify_all()

    def wait_for(self, case: Case) -> Trial:
        with self._changed:
            self._changed.wait_for(lambda: case in self._trials)
            return self._trials[case]

    def with_evidence(self, reported: Trial) -> Trial:
        """Return the controller's full copy of a trial, whose evidence a worker never gets."""
        return self._trials.get(reported.result.case, reported)


def _without_evidence(trial: Trial) -> str:
    """Pack a trial for the workers. Its evidence can be large, and only the controller needs it."""
    return packed(Trial(replace(trial.result, events=(), log="")))


class BackgroundProcess:
    """Starts and stops the background process, and receives its trials and bad endings."""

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
        arguments = [replace(settings, case_ids=case_ids).to_json(), workers]
        module = "conformance.runner.background_process"
        self._helper = Helper(module, arguments, self._receive, self._fail_unfinished)

    def stop(self) -> None:
        self._helper.stop()

    def finish(self) -> None:
        """Stop the process and receive its last endings. Raise if it died after its last case."""
        if (status := self._helper.stop()) and not self._unfinished:
            raise NoVerdictError(f"the background process ended with status {status}")

    def _receive(self, news: Trial | ProcessEnding) -> None:
        if isinstance(news, Trial):
            self._unfinished.remove(news.result.case)
            self._trials.add(news)
        else:
            self._on_bad_end(news)

    def _fail_unfinished(self, status: int) -> None:
        message = f"the background process ended with status {status}"
        for case in self._unfinished:
            self._trials.add(Trial(CaseResult(case, "error", message=message)))
