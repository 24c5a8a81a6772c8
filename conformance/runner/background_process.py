"""The process that runs the background's cases, each in a thread with a world of its own."""

import gc
import threading
from functools import partial
from itertools import filterfalse

from conformance.cases.registry import is_hold
from conformance.config.settings import Settings
from conformance.model.case import Case
from conformance.runner.helper import ParentProcess
from conformance.runner.judge import Judge
from conformance.runner.overlap import Overlap, RunningSlot
from conformance.runner.planning import cases_of
from conformance.runner.trial import Trial, try_case
from conformance.runner.worlds import world_for
from conformance.spec.rules import MAX_WORLD_SIZE, RULES
from conformance.system.cores import useful_workers
from conformance.system.exits import await_exits
from conformance.system.heap import share_freed_memory
from conformance.system.spares import Spares


def main() -> None:
    """Read the orders, and write a line with each case's trial and each bad ending."""
    share_freed_memory()
    starter = ParentProcess()
    settings, workers = starter.orders
    _Background(Settings.from_json(settings), max(workers, 1), starter).run()


class _Background:
    def __init__(self, settings: Settings, workers: int, starter: ParentProcess) -> None:
        self._starter = starter
        self._settings = settings
        self._workers = workers
        self._spares, self._judges_spares = Spares(), Spares()
        self._overlap = Overlap()
        self._judge = Judge(settings, self._judges_spares, self._overlap.raise_if_cancelled)
        # The failures of one rule mostly share their experiments, and their time for a trigger.
        self._judging_of = {rule: threading.Lock() for rule in RULES.values()}
        self._judging = threading.Semaphore(workers)

    def run(self) -> None:
        self._starter.on_stop(self._overlap.cancel)
        cases = [case for case in cases_of(self._settings) if self._settings.selects(case)]
        gc.freeze()
        # The holds take longest, and their worlds are small.
        for case in filter(is_hold, cases):
            self._overlap.start(partial(self._run, case), useful_workers(), connections=0)
        for case in filterfalse(is_hold, cases):
            self._overlap.start(partial(self._run, case), self._workers, connections=MAX_WORLD_SIZE)
        self._overlap.join()
        self._spares.close()
        self._judges_spares.close()
        await_exits()

    def _run(self, case: Case, turn: RunningSlot) -> None:
        # A hold is about time, so its process must be of a known age.
        spares = None if is_hold(case) else self._spares
        with world_for(case, self._settings, spares, self._starter.tell) as world:
            turn.watch(world)
            trial = try_case(case, world, self._settings)
        turn.step_aside()
        # Any other failure may follow from a more basic one, which the session's judge meets first.
        if trial.violation and case.rule.level == "should" and not trial.violation.in_setup:
            with self._judging_of[case.rule], self._judging:
                trial = Trial(self._judge.explain(trial))
        self._starter.tell(trial)
