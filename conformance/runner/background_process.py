"""The background process itself. It runs each case in its own thread and its own world."""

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
from conformance.runner.planning import selected_cases
from conformance.runner.trial import Trial, try_case
from conformance.runner.worlds import world_for
from conformance.spec.rules import MAX_WORLD_SIZE, RULES
from conformance.system.cores import useful_workers
from conformance.system.exits import await_exits
from conformance.system.heap import share_freed_memory
from conformance.system.spares import Spares


def main() -> None:
    """Run the cases that the parent asks for, and send it each trial and each bad ending."""
    share_freed_memory()
    parent = ParentProcess()
    settings, workers = parent.orders
    _Background(Settings.from_json(settings), max(workers, 1), parent).run()


class _Background:
    def __init__(self, settings: Settings, workers: int, parent: ParentProcess) -> None:
        self._parent = parent
        self._settings = settings
        self._workers = workers
        self._spares, self._judges_spares = Spares(), Spares()
        self._overlap = Overlap()
        self._judge = Judge(settings, self._judges_spares, self._overlap.raise_if_cancelled)
        # One rule's failures are explained one at a time, because they mostly share their
        # experiments and their time limit for finding a trigger.
        self._rule_locks = {rule: threading.Lock() for rule in RULES.values()}
        self._judging_slots = threading.Semaphore(workers)

    def run(self) -> None:
        self._parent.on_stop(self._overlap.cancel)
        cases = selected_cases(self._settings)
        gc.freeze()
        # The holds start first, because they take longest and their worlds are small.
        for case in filter(is_hold, cases):
            self._overlap.start(partial(self._run, case), useful_workers(), connections=0)
        for case in filterfalse(is_hold, cases):
            self._overlap.start(partial(self._run, case), self._workers, connections=MAX_WORLD_SIZE)
        self._overlap.join()
        self._spares.close()
        self._judges_spares.close()
        await_exits()

    def _run(self, case: Case, slot: RunningSlot) -> None:
        # A hold tests the effect of time, so it needs a fresh process, whose age is known.
        spares = None if is_hold(case) else self._spares
        with world_for(case, self._settings, spares, self._parent.tell) as world:
            slot.watch(world)
            trial = try_case(case, world, self._settings)
        slot.step_aside()
        # Failures of `must` cases and of set-up steps are left to the session's judge, which
        # first sees any more basic failure that may have caused them.
        if trial.violation and case.rule.level == "should" and not trial.violation.in_setup:
            with self._rule_locks[case.rule], self._judging_slots:
                trial = Trial(self._judge.explain(trial))
        self._parent.tell(trial)
