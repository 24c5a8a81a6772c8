"""A whole soak: episode after episode, with results that do not grow in number."""

import gc
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import get_args

from conformance.config.settings import Settings
from conformance.model.case import Case
from conformance.model.ending import WHOLE_RUN_CASES, ProcessEnding
from conformance.model.errors import NoVerdictError
from conformance.model.results import CaseResult, Run
from conformance.model.violation import Violation
from conformance.runner.ending_judge import EndingJudge
from conformance.runner.helper import Helper
from conformance.scenario.history import STOP_RULE
from conformance.scenario.long_lives import LONG_LIVES, LongLife
from conformance.scenario.steps import FaultKind, Scenario
from conformance.scenario.verdicts import reach_words
from conformance.spec.rules import RULES, Rule
from conformance.system.exits import await_exits
from conformance.tools.soak import long_lives_process
from conformance.tools.soak.episodes import Episode, Theatre, generate
from conformance.tools.soak.findings import first_result, investigate

FAULTS = (*get_args(FaultKind), "late")
# What is checked: the rule, the case's variant, and what must have been counted for a pass.
_PROPERTIES = [
    ("allreduce.real-processes", "exact-sums", "sums"),
    ("frame.no-extra-bytes", "right-bytes", "sums"),
    ("failure.buffer-unchanged", "unchanged-buffers", "buffers"),
    ("stream.combined", "explained-errors", "calls"),
    ("failure.end-of-stream", "calls-end", "errors"),
    (STOP_RULE, "carries-on", "stop"),
    *((case.rule.id, case.variant, "worlds") for case in WHOLE_RUN_CASES),
]
# In a shorter soak, the process of the long lives would hardly have started.
_SECONDS_FOR_LONG_LIVES = 2
_RECENT_EPISODES = 8


class Soak:
    def __init__(self, settings: Settings, run: Run, say: Callable[[str], None]) -> None:
        self._settings, self._run, self._say = settings, run, say
        self._problems: dict[Rule, CaseResult] = {}
        # The `should` rules that have not been reported yet.
        self._shoulds = set(RULES)
        self._endings = EndingJudge(settings, self._rerun_from_the_start)
        self._theatre = Theatre(settings, self._endings.add)
        self._tally, self._extent_flags = self._theatre.tally, list[str]()
        # By title, how many calls each long life has made.
        self._distances: dict[str, int] = {}
        self._failed_lives: deque[long_lives_process.Failed] = deque()

    @property
    def counts(self) -> str:
        tally = self._tally
        faults = sum(tally[kind] for kind in FAULTS)
        calls = f"calls {tally['calls']:,}, errors {tally['errors']:,}"
        counts = f"worlds {tally['worlds']:,}, {calls}, faults {faults:,}"
        if lived := sum(self._distances.copy().values()):
            return f"{counts}, calls in long lives {lived:,}"
        return counts

    @property
    def faults_by_kind(self) -> str:
        return ", ".join(f"{kind} {self._tally[kind]:,}" for kind in FAULTS)

    def play(self, seconds: float, only: int | None, on_progress: Callable[[], None]) -> None:
        """At least one episode, and more until the time is up or a failure gates."""
        self._extent_flags = [f"--seconds={seconds:g}"] * bool(seconds)
        self._extent_flags += [f"--episode={only}"] * (only is not None)
        has_long_lives = only is None and seconds >= _SECONDS_FOR_LONG_LIVES
        # This spares each collection the objects that exist now.
        gc.freeze()
        try:
            with self._theatre.world, self._long_lives(has_long_lives):
                self._play_episodes(seconds, only, on_progress)
            self._report_failed_lives()
            await_exits()
        finally:
            gc.unfreeze()
            self._conclude(has_long_lives)
        names = [member.name for member in self._settings.implementations]
        untried = [name for name in names if not self._tally[f"sums of {name}"]]
        if untried and only is None and not self._has_failed():
            cause = f"{', '.join(untried)} finished no all-reduce with another rank"
            raise NoVerdictError(cause, "give the soak more --seconds")

    def _play_episodes(
        self, seconds: float, only: int | None, on_progress: Callable[[], None]
    ) -> None:
        # Of the even episodes and of the odd ones, which get half of the time each.
        spent, upcoming = [0.0, 0.0], [0, 1]
        recent = deque[Scenario](maxlen=_RECENT_EPISODES)
        while True:
            kind, start = spent.index(min(spent)), time.monotonic()
            number = upcoming[kind] if only is None else only
            episode = generate(self._settings.seed, number, self._settings.implementations)
            violation = self._examine(episode)
            # An episode's arrays are in cycles, which would pile up between collections.
            gc.collect()
            spent[kind] += time.monotonic() - start
            upcoming[kind] += 2
            if violation:
                self._report(replace(episode, past=tuple(chain(*recent))), violation)
            recent.append(episode.scenario)
            self._report_failed_lives()
            on_progress()
            if self._has_failed() or sum(spent) >= seconds:
                return

    def _examine(self, episode: Episode) -> Violation | None:
        violation, world = self._theatre.examine(episode, self._shoulds), self._theatre.world
        if any(process.reports() for process in world.processes()):
            # Its ending tells of the report.
            world.clear()
            await_exits()
        return violation

    @contextmanager
    def _long_lives(self, is_wanted: bool) -> Iterator[None]:
        if not is_wanted:
            yield
            return
        helper = Helper(long_lives_process.__name__, self._settings.to_json(), self._hear)
        try:
            yield
        finally:
            status = helper.stop()
        if status:
            raise NoVerdictError(f"the process of the long lives ended with status {status}")

    def _hear(self, news: object) -> None:
        match news:
            case long_lives_process.Distance():
                self._distances[news.title] = news.calls
            case long_lives_process.Failed():
                self._failed_lives.append(news)
            case ProcessEnding():
                self._endings.add(news)

    def _report_failed_lives(self) -> None:
        while self._failed_lives:
            failed = self._failed_lives.popleft()
            self._report(failed.episode, failed.violation)

    def _report(self, episode: Episode, violation: Violation) -> None:
        if violation.report:
            return
        # Stored at once, so that an interrupt of the search does not lose it.
        first = first_result(episode, violation, self._settings)
        rule = first.case.rule
        self._problems[rule] = first
        self._shoulds.discard(rule.id)
        self._say(f"{episode.title}: {violation}; searching for a shorter scenario")
        self._problems[rule] = result = investigate(episode, violation, self._settings)
        if episode.number is None:
            self._problems[rule] = replace(
                result, rerun=self._rerun_from_the_start([], result.case)
            )

    def _rerun_from_the_start(self, endings: Sequence[ProcessEnding], failed: Case) -> str:
        """A process lives through many episodes, and any of them may have done the harm."""
        flags = [f"--seed={self._settings.seed}", *self._extent_flags]
        return self._settings.command_line(
            "soak", flags + ["--strict"] * (failed.rule.level == "should")
        )

    def _has_failed(self) -> bool:
        return self._endings.has_failed or any(map(self._run.gates, self._problems.values()))

    def _conclude(self, has_long_lives: bool) -> None:
        by_case = {problem.case: problem for problem in self._problems.values()}
        problems = [*self._endings.failures(), *by_case.values()]
        results = sorted(problems, key=lambda it: not self._run.gates(it))
        # A soak that has stopped at a failure vouches for nothing else.
        for rule, variant, evidence in [] if self._has_failed() else _PROPERTIES:
            if all(problem.case.rule.id != rule for problem in problems):
                result = CaseResult(Case(RULES[rule], "soak", variant), "pass")
                if not self._tally[evidence]:
                    result = replace(result, outcome="skipped", message=f"no episode tested {rule}")
                results.append(result)
        self._run.results = results
        self._run.total = self._run.selected = len(results)
        if pairs := self._theatre.world.pairs:
            self._run.remarks.append(reach_words(pairs))
        if has_long_lives and (self._distances or not self._has_failed()):
            self._run.remarks.append(self._distance_words())

    def _distance_words(self) -> str:
        parts = [
            f"{title} {calls:,} times ({LongLife.bytes_after(calls) // 2**20} MiB)"
            for title, calls in self._distances.items()
        ]
        if unplayed := len(LONG_LIVES) * len(self._settings.implementations) - len(parts):
            parts.append(f"{unplayed} more not begun")
        return f"long lives, of one call alone: {', '.join(parts)}"
