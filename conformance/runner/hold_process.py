"""The process that runs the holds, each in a thread with a world of its own."""

import os
import sys
import threading
from contextlib import suppress
from functools import partial

from conformance.cases.registry import all_cases, body_of_hold
from conformance.model.case import Case
from conformance.runner.settings import Settings
from conformance.runner.trial import run_trial
from conformance.runner.worlds import world_for
from conformance.system.limits import has_room_for_another_adapter

# Each case starts once the one before it has settled down to wait, or after this long.
_STAGGER_SECONDS = 0.5
_CROWDED_SECONDS = 0.2

_cancelled = threading.Event()
_printing = threading.Lock()


class _Cancelled(BaseException):
    """Not an Exception, which a trial would report."""


def main(case_ids: list[str]) -> None:
    """Read the settings, and print a line with each case's trial."""
    settings = Settings.from_json(sys.stdin.readline())
    threading.Thread(target=_cancel_at_end_of_input, daemon=True).start()
    threads: list[threading.Thread] = []
    for case in (case for case in all_cases() if case.id in case_ids):
        while any(it.is_alive() for it in threads) and not has_room_for_another_adapter():
            if _cancelled.wait(_CROWDED_SECONDS):
                break
        if _cancelled.is_set():
            break
        has_settled = threading.Event()
        threads.append(threading.Thread(target=_run, args=[case, settings, has_settled]))
        threads[-1].start()
        has_settled.wait(_STAGGER_SECONDS)
    for thread in threads:
        thread.join()


def _cancel_at_end_of_input() -> None:
    # Not through `sys.stdin`, whose lock would be held as the interpreter exits.
    os.read(sys.stdin.fileno(), 1)
    _cancelled.set()


def _run(case: Case, settings: Settings, has_settled: threading.Event) -> None:
    def on_tick() -> None:
        if _cancelled.is_set():
            raise _Cancelled
        if world.loop.is_quiet:
            has_settled.set()

    with (
        suppress(_Cancelled, BrokenPipeError),
        world_for(case, settings) as world,
    ):
        world.loop.alarms.append(on_tick)
        trial = run_trial(case, world, partial(body_of_hold(case), world), settings)
        with _printing, open(sys.stdout.fileno(), "w", closefd=False) as output:
            print(case.id, trial.to_text(), file=output)
    has_settled.set()
