"""The cases that may wait for long. They run side by side, in a process beside the session.

The session's own item for such a case only collects its trial.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from conformance.cases.registry import is_hold
from conformance.config.settings import Settings
from conformance.model.case import Case
from conformance.model.ending import ProcessEnding
from conformance.model.errors import NoVerdictError
from conformance.model.results import CaseResult
from conformance.runner.channels import packed, tell, unpacked
from conformance.runner.trial import Trial

# The path is not passed in PYTHONPATH, which the adapters would inherit.
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); import conformance.system.lean_numpy;"
    "from conformance.runner.background_process import main; main()"
)


def for_the_background(cases: list[Case], settings: Settings, stops_early: bool) -> list[Case]:
    """The holds, and the cases that an ordinary port may hang in while the run goes on."""

    def may_wait(case: Case) -> bool:
        if is_hold(case):
            return True
        # A log that is shown comes from one case at a time.
        if settings.shows_log:
            return False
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
        self._on_bad_end, self._has_lost_cases = on_bad_end, False
        case_ids = [case.id for case in cases]
        trials.expect(set(case_ids))
        # Not its standard output, to which anything that Python loads as it starts may print.
        lines, its_end = os.pipe()
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, json.dumps(sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[its_end],
                encoding="ascii",
                start_new_session=True,
            )
        finally:
            os.close(its_end)
        self._reader = threading.Thread(
            target=self._collect, args=[lines, set(cases), trials], daemon=True
        )
        self._reader.start()
        orders = [replace(settings, case_ids=case_ids).to_json(), workers, its_end]
        print(json.dumps(orders), file=self._process.stdin, flush=True)

    def stop(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._reader.join()

    def finish(self) -> None:
        """Wait until it has told how each of its adapters ended."""
        self.stop()
        if (status := self._process.wait()) and not self._has_lost_cases:
            raise NoVerdictError(f"the background process ended with status {status}")

    def _collect(self, descriptor: int, unfinished: set[Case], trials: BackgroundTrials) -> None:
        with open(descriptor, encoding="ascii") as lines:
            for line in lines:
                match unpacked(line) if line.endswith("\n") else None:
                    case Trial() as trial:
                        unfinished.remove(trial.result.case)
                        trials.add(trial)
                    case ProcessEnding() as ending:
                        self._on_bad_end(ending)
        self._has_lost_cases = bool(unfinished)
        message = f"the background process ended with status {self._process.wait()}"
        for case in unfinished:
            trials.add(Trial(CaseResult(case, "error", message=message)))
