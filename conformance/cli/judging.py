"""The `run` and `interop` commands."""

import argparse
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from conformance.cli.choosing import add_choice_options, choose_many, choose_one
from conformance.cli.reporting import (
    add_report_options,
    check_outputs,
    reported,
    write_known_failures,
)
from conformance.model.errors import NoVerdictError
from conformance.model.results import Run
from conformance.reports.terminal import Terminal
from conformance.runner.execution import Scheduling, execute
from conformance.runner.options import JUDGING, declare
from conformance.runner.planning import cases_of, make_plan, settings_from


def configure_run(parser: argparse.ArgumentParser) -> None:
    add_choice_options(parser, "default: reference")
    _add_judging_options(parser)
    parser.set_defaults(execute=_execute, interop=False)


def configure_interop(parser: argparse.ArgumentParser) -> None:
    add_choice_options(parser, "default: all that can run here")
    _add_judging_options(parser)
    parser.set_defaults(execute=_execute, interop=True)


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


def _execute(options: argparse.Namespace) -> int:
    if options.write_known_failures and (options.case or options.exitfirst):
        hint = "leave out --case and -x"
        raise NoVerdictError("--write-known-failures needs a complete run", hint)
    if options.workers and options.tx:
        raise NoVerdictError("-n and --tx do not combine", "--tx popen adds a local worker")
    check_outputs(options)
    terminal = Terminal(sys.stdout)
    with reported(
        options, terminal, verbose=options.verbose, stopped_early=options.exitfirst
    ) as run:
        _judge(options, run, terminal)
    if (path := options.write_known_failures) and run.verdict != "error":
        write_known_failures(path, run)
        terminal.say(f"wrote {path}")
    return run.exit_status


def _judge(options: argparse.Namespace, run: Run, terminal: Terminal) -> None:
    if options.interop:
        implementations, run.left_out = choose_many(options, terminal.say)
        run.members = [implementation.name for implementation in implementations]
    else:
        implementations = [choose_one(options, terminal.say)]
    run.implementation = ", ".join(implementation.name for implementation in implementations)
    wanted = replace(
        settings_from(options, implementations, options.names, options.adapter or []),
        interop=options.interop,
        every_hang=options.every_hang or bool(options.write_known_failures),
    )
    cases = cases_of(wanted)
    run.total = len(cases)
    # A list that is being written is not read: it may be missing, or out of date.
    listing = "" if options.write_known_failures else options.known_failures
    plan = make_plan(wanted, listing, terminal.say)
    run.greetings, run.selected = plan.greetings, sum(map(wanted.selects, cases))
    run.sources = plan.sources
    terminal.header(run, wanted.timeout)
    if plan.sources or "rust" in plan.greetings:
        terminal.say("note: rust is the crate's tcp_transport.rs only, and not its distributed.rs")
    scheduling = Scheduling(options.exitfirst, options.workers, options.tx)
    with terminal.showing_progress(run):
        execute(plan, scheduling, run, partial(terminal.case_ended, run))
