"""A whole soak: episode after episode, with results that do not grow in number."""

import gc
import itertools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from conformance.config.settings import Settings
from conformance.harness.world import World
from conformance.model.case import Case
from conformance.model.ending import WHOLE_RUN_CASES, ProcessEnding
from conformance.model.errors import NoVerdictError
from conformance.model.results import CaseResult, Run, failure_of
from conformance.runner.ending_judge import EndingJudge
from conformance.runner.worlds import show_log
from conformance.spec.rules import RULES, Rule
from conformance.system.exits import await_exits
from conformance.tools.soak.findings import Finding, examine
from conformance.tools.soak.history import STOP_RULE
from conformance.tools.soak.schedule import FAULTS, Episode, generate
from conformance.tools.soak.shrink import shrink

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
_SHRINK_SECONDS = 10
# Of a timeout, for a hang during the search.
_SHORTENED_WAIT = 0.04


class Soak:
    def __init__(self, settings: Settings, run: Run, say: Callable[[str], None]) -> None:
        self._settings, self._run, self._say = settings, run, say
        self._implementations = {it.name: it for it in settings.implementations}
        self._tally: Counter[str] = Counter()
        self._problems: dict[Rule, CaseResult] = {}
        self._endings = EndingJudge(settings, self._rerun_from_the_start)
        self._number, self._extent_flags = 0, list[str]()

    @property
    def counts(self) -> str:
        tally = self._tally
        faults = sum(tally[kind] for kind in FAULTS)
        calls = f"calls {tally['calls']:,}, errors {tally['errors']:,}"
        return f"worlds {tally['worlds']:,}, {calls}, faults {faults:,}"

    @property
    def faults_by_kind(self) -> str:
        return ", ".join(f"{kind} {self._tally[kind]:,}" for kind in FAULTS)

    def play(self, seconds: float, only: int | None, on_progress: Callable[[], None]) -> None:
        """At least one episode, and more until the time is up or a failure gates."""
        names, deadline = list(self._implementations), time.monotonic() + seconds
        self._extent_flags = [f"--seconds={seconds:g}"] * bool(seconds)
        self._extent_flags += [f"--episode={only}"] * (only is not None)
        # This spares each collection the objects that exist now.
        gc.freeze()
        try:
            with self._watched_world() as world:
                for number in itertools.count() if only is None else itertools.repeat(only):
                    self._play_episode(world, number)
                    # An episode's arrays are in cycles, which would pile up between collections.
                    gc.collect()
                    on_progress()
                    if self._has_failed() or time.monotonic() >= deadline:
                        break
            await_exits()
        finally:
            gc.unfreeze()
            self._conclude()
        untried = [name for name in names if not self._tally[f"sums of {name}"]]
        if untried and only is None and not self._has_failed():
            cause = f"{', '.join(untried)} finished no all-reduce with another rank"
            raise NoVerdictError(cause, "give the soak more --seconds")

    def _play_episode(self, world: World, number: int) -> None:
        self._number = number
        episode = generate(self._settings.seed, number, list(self._implementations))
        found = examine(world, episode, self._implementations, self._tally)
        self._tally["worlds"] += 1
        if any(process.reports() for process in world.processes()):
            # Its ending tells of the report.
            world.clear()
            await_exits()
        if found and found.violation.report:
            return
        if found and found.rule.level == "should":
            found = self._without_excuses(found)
        if found and found.rule not in self._problems:
            self._report(found, number)

    def _watched_world(self) -> World:
        world = self._new_world()
        world.on_bad_end = lambda ending: self._endings.add(
            replace(ending, origin=f"episode {self._number}")
        )
        if self._settings.shows_log:
            world.on_log = lambda lane, line: show_log(f"episode {self._number} {lane}", line)
        return world

    def _rerun_from_the_start(self, endings: Sequence[ProcessEnding], failed: Case) -> str:
        """A process lives through many episodes, and any of them may have done the harm."""
        flags = [f"--seed={self._settings.seed}", *self._extent_flags]
        return self._settings.command_line(
            "soak", flags + ["--strict"] * (failed.rule.level == "should")
        )

    def _new_world(self) -> World:
        return World(self._settings.implementations[0], "world", self._settings.timeout)

    def _has_failed(self) -> bool:
        return self._endings.has_failed or any(map(self._run.gates, self._problems.values()))

    def _without_excuses(self, found: Finding) -> Finding:
        """An error that comes without any stop or long pause too is no `should` matter."""
        calm = self._replay(found.episode.without(lambda it: it.kind == "stop" or it.seconds > 1))
        return calm if calm and calm.rule.level == "must" else found

    def _report(self, found: Finding, number: int) -> None:
        # Stored at once, so that an interrupt of the search does not lose it.
        self._problems[found.rule] = self._result(found, number, "not shortened")
        self._say(f"episode {number}: {found.violation}; searching for a shorter history")
        shortest = shrink(found, partial(self._replay, wait_scale=_SHORTENED_WAIT), _SHRINK_SECONDS)
        if shortest is found:
            return
        # Only a whole timeout shows a hang.
        sure = self._replay(shortest.episode) if shortest.violation.kind == "hang" else shortest
        if sure and sure.is_like(found):
            self._problems[found.rule] = self._result(sure, number, "shortened")

    def _replay(self, episode: Episode, wait_scale: float = 1) -> Finding | None:
        """In new processes, so that the history alone is enough to show the failure."""
        with self._new_world() as world:
            world.loop.wait_scale = wait_scale
            return examine(world, episode, self._implementations, Counter())

    def _result(self, found: Finding, number: int, state: str) -> CaseResult:
        flags = [f"--seed={self._settings.seed}", f"--episode={number}"]
        flags += ["--strict"] * (found.rule.level == "should")
        return replace(
            failure_of(Case(found.rule, "soak", "history"), found.violation),
            example=f"episode {number}, {state}; {found.episode}",
            rerun=self._settings.command_line("soak", flags),
        )

    def _conclude(self) -> None:
        problems = [*self._endings.failures(), *self._problems.values()]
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
