"""The `soak` command: plays random scenarios for a given time."""

import argparse
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from conformance.cli.choosing import DEFAULT_IS_ONE, add_choice_options, choose_named
from conformance.cli.reporting import add_report_options, check_outputs, reported
from conformance.cli.saving import add_saving_option, require_folder, save_failures
from conformance.config.options import JUDGING, add_log_option, declare
from conformance.model.errors import NoVerdictError
from conformance.reports.summary import gating_words
from conformance.reports.terminal import Terminal
from conformance.runner.planning import make_plan, settings_from
from conformance.tools.soak.session import Soak

_DEFAULT_SECONDS = 60
_LINES_OF_PROGRESS = 6
_LEAST_SECONDS_APART, _MOST_SECONDS_APART = 1, 30


def configure(parser: argparse.ArgumentParser) -> None:
    add_choice_options(parser, DEFAULT_IS_ONE)
    add = parser.add_argument_group("running the scenarios").add_argument
    add("--seconds", metavar="N", help=f"how long to run (default: {_DEFAULT_SECONDS})")
    add("--seed", metavar="N", default="0", help="the seed of the random scenarios (default: 0)")
    add(
        "--episode",
        metavar="N",
        help="play only scenario number N: once, or repeatedly if --seconds is given",
    )
    declare(add, {"strict": JUDGING["strict"]})
    add_log_option(add)
    add_saving_option(add)
    add_report_options(parser)
    parser.set_defaults(execute=_execute, case=[], thorough=False)


def _execute(options: argparse.Namespace) -> int:
    options.seed = _whole_number("--seed", options.seed)
    only = None if options.episode is None else _whole_number("--episode", options.episode, 0)
    seconds: float = _DEFAULT_SECONDS if only is None else 0
    if options.seconds is not None:
        seconds = _seconds(options.seconds)
    check_outputs(options)
    require_folder(options)
    terminal = Terminal(sys.stdout)
    with reported(options, terminal, verbose=True) as run:
        implementations = choose_named(options)
        run.implementation = ", ".join(port.name for port in implementations)
        wanted = settings_from(options, implementations, options.names, options.adapter or [])
        plan = make_plan(replace(wanted, shows_log=options.shows_log), "", terminal.say)
        run.greetings, run.sources = plan.greetings, plan.sources
        terminal.introduce(run)
        extent = f"soaking for {seconds:g} s" if seconds else f"episode {only}"
        terminal.say(
            f"{extent}; {gating_words(run)}; timeout {wanted.timeout:g} s; seed {run.seed}"
        )
        soak = Soak(plan.settings, run, terminal.say)
        try:
            with _showing_progress(terminal, soak, seconds, options.shows_log) as on_progress:
                soak.play(seconds, only, on_progress)
        finally:
            terminal.say(f"{soak.counts} ({soak.faults_by_kind})")
        if options.save_failures:
            save_failures(run, plan.settings, Path(options.save_failures), terminal.say)
    return run.exit_status


def _whole_number(flag: str, text: str, least: float = -math.inf) -> int:
    with suppress(ValueError):
        if int(text) >= least:
            return int(text)
    limit = f" from {least} up" if math.isfinite(least) else ""
    raise NoVerdictError(f"{flag} takes a whole number{limit}, not {text!r}")


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise NoVerdictError(f"--seconds takes a number above 0, not {text!r}")


@contextmanager
def _showing_progress(
    terminal: Terminal, soak: Soak, seconds: float, shows_log: bool
) -> Iterator[Callable[[], None]]:
    """Yield a function that shows progress: as a bar on a terminal, or else as lines."""
    start = last_line = time.monotonic()
    interval = min(max(seconds / _LINES_OF_PROGRESS, _LEAST_SECONDS_APART), _MOST_SECONDS_APART)

    def print_line() -> None:
        nonlocal last_line
        if time.monotonic() - last_line >= interval and seconds:
            last_line = time.monotonic()
            terminal.say(f"{last_line - start:.0f} of {seconds:g} s: {soak.counts}")

    # A progress bar would be drawn over the log.
    if shows_log or not terminal.can_animate:
        yield print_line
        return
    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=terminal.console, transient=True) as bar:
        task = bar.add_task("", total=seconds or None)
        yield lambda: bar.update(task, completed=time.monotonic() - start, description=soak.counts)
