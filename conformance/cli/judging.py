"""The `run` and `interop` commands."""

import argparse
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from conformance.cli.choosing import DEFAULT_HELP, add_choice_options, choose_many, choose_one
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
from conformance.runner.planning import cases_of, make_plan, settings_from, with_scenarios
from conformance.system.limits import require_descriptors_for_whole_run


def configure_run(parser: argparse.ArgumentParser) -> None:
    add_choice_options(parser, DEFAULT_HELP)
    declare(parser.add_argument, PYTHON)
    _add_judging_options(parser)
    add = parser.add_argument_group("scenarios").add_argument
    add(
        "--scenario",
        metavar="PATH",
        action="append",
        default=[],
        help="run this file or folder instead of the built-in cases",
    )
    add_saving_option(add)
    _add_editing_options(parser).add_argument(
        "--debug", action="store_true", help="run one case with no deadlines; wait for a debugger"
    )
    parser.set_defaults(execute=_execute, interop=False)


def configure_interop(parser: argparse.ArgumentParser) -> None:
    add_choice_options(parser, "default: all that can run here")
    _add_judging_options(parser)
    _add_editing_options(parser)
    parser.set_defaults(
        execute=_execute, interop=True, python=None, debug=False, save_failures=None
    )


def worker_count(text: str) -> str:
    if text != "auto" and not (text.isascii() and text.isdigit()):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number nor auto")
    return text


def _add_judging_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("judging").add_argument
    declare(add, JUDGING)
    add("--every-hang", action="store_true", help="run every case, however many hang")
    add("-x", "--exitfirst", action="store_true", help="stop at the first case that gates")
    add(
        "-n", metavar="N", dest="workers", type=worker_count, help="default: by the number of cores"
    )
    add("--tx", metavar="SPEC", action="append", default=[], help="add an xdist worker elsewhere")
    add = add_report_options(parser).add_argument
    add("-v", "--verbose", action="store_true", help="show the evidence for every cause")
    add("--write-known-failures", metavar="FILE", type=Path, help="list this run's failures")


def _add_editing_options(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("while you edit")
    add = group.add_argument
    add("--lf", action="store_true", help="only the cases that failed or warned last time")
    add_log_option(add)
    return group


def _check_combinations(options: argparse.Namespace) -> None:
    is_partial = options.case or options.exitfirst or options.lf or options.debug
    if options.write_known_failures and is_partial:
        hint = "leave out --case, -x, --lf and --debug"
        raise NoVerdictError("--write-known-failures needs a complete run", hint)
    if options.debug and options.save_failures:
        raise NoVerdictError("--save-failures replays a failure, which --debug would hold up")
    if options.workers and options.tx:
        raise NoVerdictError("-n and --tx do not combine", "--tx popen adds a local worker")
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
        wanted, rewriter = _settings(options, run, terminal), None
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
    return (
        settings
        if options.interop
        else with_scenarios(settings, options.scenario, options.save_failures)
    )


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
    # A list that is being written is not read: it may be missing, or out of date.
    listing = "" if options.write_known_failures else options.known_failures
    plan = make_plan(wanted, listing, terminal.say)
    run.greetings, run.selected = plan.greetings, sum(map(wanted.selects, cases))
    run.sources, run.reused = plan.sources, any(it.reuse for it in wanted.implementations)
    terminal.header(run, wanted.timeout)
    if plan.sources:
        terminal.say("note: rust is the crate's tcp_transport.rs only, and not its distributed.rs")
    # As with pytest, a log that is shown comes from one case at a time.
    workers = options.workers or ("0" if wanted.shows_log else None)
    scheduling = Scheduling(options.exitfirst and not options.debug, workers, options.tx)
    try:
        # The bar would be drawn over the log.
        with nullcontext() if wanted.shows_log else terminal.showing_progress(run):
            execute(plan, scheduling, run, partial(terminal.case_ended, run))
    finally:
        last_failed.update(wanted, run.results)
    if options.save_failures:
        save_failures(run, plan.settings, Path(options.save_failures), terminal.say)


def _for_debugging(wanted: Settings) -> Settings:
    """Of the cases that last failed, the first is the most basic."""
    cases = [case.id for case in cases_of(wanted) if wanted.selects(case)]
    if len(cases) > 1 and not wanted.case_ids:
        hint = f"choose one, as in --case {cases[0]}; after a failure, --lf takes the first"
        raise NoVerdictError(f"--debug runs one case, and {len(cases)} are selected", hint)
    return replace(
        wanted,
        case_ids=cases[:1],
        debug=True,
        shows_log=True,
        shrink_seconds=0,
    )
