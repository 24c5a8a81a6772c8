"""The `run` and `interop` commands: turn the options into settings, and run the cases."""

import argparse
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from conformance.cli.choosing import (
    DEFAULT_IS_ALL,
    DEFAULT_IS_ONE,
    add_choice_options,
    choose_many,
    choose_one,
)
from conformance.cli.reporting import add_report_options, check_outputs, reported
from conformance.cli.rewriting import ListRewriter
from conformance.cli.saving import add_saving_option, require_folder, save_failures
from conformance.config.options import JUDGING, PYTHON, add_log_option, declare
from conformance.config.settings import Settings
from conformance.implementations.builtin import REFERENCE
from conformance.model.errors import NoVerdictError
from conformance.model.results import Run
from conformance.reports.terminal import Terminal
from conformance.runner.execution import Scheduling, execute
from conformance.runner.last_failed import LastFailed
from conformance.runner.planning import (
    cases_of,
    make_plan,
    selected_cases,
    settings_from,
    with_scenarios,
)
from conformance.system.limits import require_descriptors_for_whole_run


def configure_run(parser: argparse.ArgumentParser) -> None:
    add_choice_options(parser, DEFAULT_IS_ONE)
    declare(parser.add_argument, PYTHON)
    _add_judging_options(parser)
    add = parser.add_argument_group("scenarios").add_argument
    add(
        "--scenario",
        metavar="PATH",
        action="append",
        default=[],
        help="replay this scenario file, or a folder of them, instead of the built-in cases",
    )
    add_saving_option(add)
    _add_editing_options(parser).add_argument(
        "--debug",
        action="store_true",
        help="run one case with no timeout, and pause so that you can attach a debugger",
    )
    parser.set_defaults(execute=_execute, interop=False)


def configure_interop(parser: argparse.ArgumentParser) -> None:
    add_choice_options(parser, DEFAULT_IS_ALL)
    _add_judging_options(parser)
    _add_editing_options(parser)
    parser.set_defaults(
        execute=_execute, interop=True, python=None, debug=False, save_failures=None
    )


def _worker_count(text: str) -> str:
    if text != "auto" and not (text.isascii() and text.isdigit()):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number nor auto")
    return text


def _add_judging_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("running the cases").add_argument
    declare(add, JUDGING)
    add("--every-hang", action="store_true", help="run every case, even after many have hung")
    add("-x", "--exitfirst", action="store_true", help="stop at the first case that fails the run")
    add(
        "-n",
        metavar="N",
        dest="workers",
        type=_worker_count,
        help="run the cases in N extra processes (default: chosen from the cores and the cases)",
    )
    add(
        "--tx",
        metavar="SPEC",
        action="append",
        default=[],
        help="run cases on this pytest-xdist worker, such as ssh=HOST; may be repeated",
    )
    add = add_report_options(parser).add_argument
    add("-v", "--verbose", action="store_true", help="show the details of every cause of failure")
    add(
        "--write-known-failures",
        metavar="FILE",
        type=Path,
        help="write or update a list of this run's failures, for --known-failures",
    )


def _add_editing_options(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("while you edit")
    add = group.add_argument
    add("--lf", action="store_true", help="run only the cases that failed or warned last time")
    add_log_option(add)
    return group


def _check_combinations(options: argparse.Namespace) -> None:
    is_partial = options.case or options.exitfirst or options.lf or options.debug
    if options.write_known_failures and is_partial:
        hint = "leave out --case, -x, --lf and --debug"
        raise NoVerdictError("--write-known-failures needs a complete run", hint)
    if options.debug and options.save_failures:
        raise NoVerdictError("--save-failures and --debug cannot be combined")
    if options.workers and options.tx:
        raise NoVerdictError("-n and --tx cannot be combined", "--tx popen adds a local worker")
    if options.debug and (options.tx or options.workers not in (None, "0")):
        raise NoVerdictError("--debug runs in the command's own process", "leave out -n and --tx")


def _execute(options: argparse.Namespace) -> int:
    _check_combinations(options)
    check_outputs(options)
    require_folder(options)
    terminal = Terminal(sys.stdout)
    with reported(
        options, terminal, verbose=options.verbose, stopped_early=options.exitfirst
    ) as run:
        wanted = _settings(options, run, terminal)
        rewriter = None
        if path := options.write_known_failures:
            is_named = bool(options.names) or wanted.implementations[0].name != REFERENCE.name
            rewriter = ListRewriter(path, wanted, options.config, is_named)
        _judge(options, wanted, run, terminal)
    if rewriter and run.verdict != "error":
        rewriter.write(run.results)
        terminal.say(f"wrote {path}")
    return run.exit_status


def _settings(options: argparse.Namespace, run: Run, terminal: Terminal) -> Settings:
    if options.interop:
        implementations, run.left_out = choose_many(options, terminal.say)
        run.members = [implementation.name for implementation in implementations]
    else:
        implementations = [choose_one(options)]
    run.implementation = ", ".join(implementation.name for implementation in implementations)
    typed = ["--python", options.python] if options.python else options.names
    if not (typed or options.adapter or options.interop):
        typed = [run.implementation]
    settings = replace(
        settings_from(options, implementations, typed, options.adapter or []),
        interop=options.interop,
        every_hang=options.every_hang or bool(options.write_known_failures),
        shows_log=options.shows_log,
        saves_failures=bool(options.save_failures),
    )
    if options.interop:
        return settings
    return with_scenarios(settings, options.scenario, options.save_failures)


def _judge(options: argparse.Namespace, wanted: Settings, run: Run, terminal: Terminal) -> None:
    last_failed = LastFailed(wanted)
    if options.debug:
        wanted = replace(wanted, implementations=[replace(wanted.implementations[0], reuse=False)])
    if options.lf:
        wanted = last_failed.narrow(wanted, terminal.say)
        run.seed = wanted.seed
    if options.debug:
        wanted = _for_debugging(wanted)
    cases = cases_of(wanted)
    run.total = len(cases)
    if not wanted.interop and all(map(wanted.selects, cases)):
        require_descriptors_for_whole_run()
    # A run that writes the known failures ignores the old list, which may be missing or stale.
    known_failures = "" if options.write_known_failures else options.known_failures
    plan = make_plan(wanted, known_failures, terminal.say)
    run.greetings, run.selected = plan.greetings, len(selected_cases(wanted))
    run.sources, run.reused = plan.sources, any(port.reuse for port in wanted.implementations)
    terminal.header(run, wanted.timeout)
    if plan.sources:
        terminal.say("note: rust is the crate's tcp_transport.rs only, and not its distributed.rs")
    # With -s, cases run one at a time by default, so that their logs do not interleave.
    workers = options.workers or ("0" if wanted.shows_log else None)
    scheduling = Scheduling(options.exitfirst and not options.debug, workers, options.tx)
    try:
        # A progress bar would be drawn over the log.
        with nullcontext() if wanted.shows_log else terminal.showing_progress(run):
            execute(plan, scheduling, run, partial(terminal.case_ended, run))
    finally:
        last_failed.update(wanted, run.results)
    if options.save_failures:
        save_failures(run, plan.settings, Path(options.save_failures), terminal.say)


def _for_debugging(wanted: Settings) -> Settings:
    """Narrow the run to one case. With `--lf`, that case is the first and most basic failure."""
    cases = [case.id for case in selected_cases(wanted)]
    if len(cases) > 1 and not wanted.case_ids:
        hint = f"choose one, as in --case {cases[0]}; after a failure, --lf takes the first"
        raise NoVerdictError(f"--debug runs one case, and {len(cases)} are selected", hint)
    return replace(wanted, case_ids=cases[:1], debug=True, shows_log=True, shrink_seconds=0)
