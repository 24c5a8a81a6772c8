"""Runs a soak, and reports one result for each check or broken rule, not for each episode."""

import gc
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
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
from conformance.tools.soak.episodes import Episode, EpisodePlayer, generate
from conformance.tools.soak.findings import first_result, investigate

FAULTS = (*get_args(FaultKind), "sleep")
# Each check has a rule, a case variant, and a key of the tally. A check is skipped if the tally has
# counted nothing under its key.
_CHECKS = [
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
        # A broken `should` rule is reported only once, and then removed from this set.
        self._shoulds = set(RULES)
        self._endings = EndingJudge(settings, self._rerun_from_the_start)
        self._player = EpisodePlayer(settings, self._endings.add)
        self._tally, self._extent_flags = self._player.tally, list[str]()
        self._calls_by_life: dict[str, int] = {}
        self._failed_lives: deque[long_lives_process.LifeFailure] = deque()

    @property
    def counts(self) -> str:
        tally = self._tally
        faults = sum(tally[kind] for kind in FAULTS)
        calls = f"calls {tally['calls']:,}, errors {tally['errors']:,}"
        counts = f"worlds {tally['worlds']:,}, {calls}, faults {faults:,}"
        if lived := sum(self._calls_by_life.copy().values()):
            return f"{counts}, calls on long-lived connections {lived:,}"
        return counts

    @property
    def faults_by_kind(self) -> str:
        return ", ".join(f"{kind} {self._tally[kind]:,}" for kind in FAULTS)

    def play(self, seconds: float, only: int | None, on_progress: Callable[[], None]) -> None:
        """Play at least one episode, and more until the time is up or a failure fails the run.

        With `only`, every episode is the one of that number.
        """
        self._extent_flags = [f"--seconds={seconds:g}"] if seconds else []
        if only is not None:
            self._extent_flags.append(f"--episode={only}")
        has_long_lives = only is None and seconds >= _SECONDS_FOR_LONG_LIVES
        # Freezing the objects that exist now speeds up the collection after each episode.
        gc.freeze()
        try:
            with self._player.world, self._long_lives() if has_long_lives else nullcontext():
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
        # Index 0 is for even episodes and index 1 for odd ones. Each kind gets half the time.
        spent, upcoming = [0.0, 0.0], [0, 1]
        recent = deque[Scenario](maxlen=_RECENT_EPISODES)
        while True:
            parity, start = spent.index(min(spent)), time.monotonic()
            number = upcoming[parity] if only is None else only
            episode = generate(self._settings.seed, number, self._settings.implementations)
            violation = self._examine(episode)
            # An episode's arrays are in reference cycles, and would pile up between collections.
            gc.collect()
            spent[parity] += time.monotonic() - start
            upcoming[parity] += 2
            if violation:
                self._report(replace(episode, past=tuple(chain(*recent))), violation)
            recent.append(episode.scenario)
            self._report_failed_lives()
            on_progress()
            if self._has_failed() or sum(spent) >= seconds:
                return

    def _examine(self, episode: Episode) -> Violation | None:
        violation, world = self._player.examine(episode, self._shoulds), self._player.world
        if any(process.reports() for process in world.processes()):
            # A checker's report is judged when its process ends, so end the processes now.
            world.clear()
            await_exits()
        return violation

    @contextmanager
    def _long_lives(self) -> Iterator[None]:
        """Play the long lives in a second process while the block runs."""
        helper = Helper(long_lives_process.__name__, self._settings.to_json(), self._take_news)
        try:
            yield
        finally:
            status = helper.stop()
        if status:
            raise NoVerdictError(f"the process of the long lives ended with status {status}")

    def _take_news(self, news: object) -> None:
        match news:
            case long_lives_process.LifeProgress():
                self._calls_by_life[news.title] = news.calls
            case long_lives_process.LifeFailure():
                self._failed_lives.append(news)
            case ProcessEnding():
                self._endings.add(news)

    def _report_failed_lives(self) -> None:
        while self._failed_lives:
            failed = self._failed_lives.popleft()
            self._report(failed.episode, failed.violation)

    def _report(self, episode: Episode, violation: Violation) -> None:
        # A checker's report reaches the results through the ending of its process.
        if violation.report:
            return
        # The result is stored at once, so that an interrupt of the search does not lose it.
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
        """Return the command for the whole soak, since any episode may have harmed a process."""
        flags = [f"--seed={self._settings.seed}", *self._extent_flags]
        if failed.rule.level == "should":
            flags.append("--strict")
        return self._settings.command_line("soak", flags)

    def _has_failed(self) -> bool:
        return self._endings.has_failed or any(map(self._run.gates, self._problems.values()))

    def _conclude(self, has_long_lives: bool) -> None:
        by_case = {problem.case: problem for problem in self._problems.values()}
        problems = [*self._endings.failures(), *by_case.values()]
        results = sorted(problems, key=self._run.gates, reverse=True)
        # A soak that has stopped at a failure passes no check.
        if not self._has_failed():
            broken = {problem.case.rule.id for problem in problems}
            results += [
                self._result_of(rule, variant, tally_key)
                for rule, variant, tally_key in _CHECKS
                if rule not in broken
            ]
        self._run.results = results
        self._run.total = self._run.selected = len(results)
        if pairs := self._player.world.pairs:
            self._run.remarks.append(reach_words(pairs))
        if has_long_lives and (self._calls_by_life or not self._has_failed()):
            self._run.remarks.append(self._long_lives_note())

    def _result_of(self, rule: str, variant: str, tally_key: str) -> CaseResult:
        result = CaseResult(Case(RULES[rule], "soak", variant), "pass")
        if self._tally[tally_key]:
            return result
        return replace(result, outcome="skipped", message=f"no episode tested {rule}")

    def _long_lives_note(self) -> str:
        parts = [
            f"{title} {calls:,} times ({LongLife.bytes_after(calls) // 2**20} MiB)"
            for title, calls in self._calls_by_life.items()
        ]
        if unplayed := len(LONG_LIVES) * len(self._settings.implementations) - len(parts):
            parts.append(f"no time for {unplayed} more such series")
        return f"calls repeated on one connection: {', '.join(parts)}"
