"""The `probe` command: tests an ordinary program that has no adapter."""

import argparse
import shlex
import sys

from conformance.cli.reporting import add_report_options, check_outputs, reported
from conformance.config.options import (
    DEFAULT_TIMEOUT,
    add_log_option,
    positive_seconds,
    whole_number,
)
from conformance.model.case import BOTH
from conformance.reports.terminal import Terminal
from conformance.tools.probe.script import LONGEST_ROUND
from conformance.tools.probe.session import Probe, ProbeOptions


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- PROGRAM [ARGS ...]"
    parser.epilog = (
        "In the program's arguments, {address}, {host}, {port}, {rank} and {world_size} are"
        " replaced by their values. The environment variables TCPREDUCE_ADDR, RANK and WORLD_SIZE"
        " are also set."
    )
    add = parser.add_argument
    add("--role", choices=BOTH, help="test the program in this role only (default: both)")
    add(
        "--length",
        metavar="N",
        type=whole_number(0, LONGEST_ROUND),
        help="the number of elements in each all-reduce (default: learn it from the program)",
    )
    add(
        "--timeout",
        metavar="SECONDS",
        type=positive_seconds,
        default=DEFAULT_TIMEOUT,
        help="how long the program may take to start or to send a frame (default: %(default)g)",
    )
    add("--strict", action="store_true", help="also fail on warnings and broken `should` rules")
    add_log_option(add)
    add_report_options(parser)
    parser.set_defaults(execute=_execute, takes_program=True, seed=0)


def _execute(options: argparse.Namespace) -> int:
    check_outputs(options)
    terminal, subject = Terminal(sys.stdout), shlex.join(options.adapter)
    with reported(options, terminal, verbose=True, subject=subject) as run:
        terminal.say(subject, "bold")
        probe_options = ProbeOptions(
            options.adapter,
            options.role,
            options.length,
            options.timeout,
            options.shows_log,
            options.strict,
        )
        Probe(
            probe_options, run, terminal.say, lambda result: terminal.case_ended(run, result)
        ).judge()
    return run.exit_status
