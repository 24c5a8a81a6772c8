"""The `probe` command."""

import argparse
import shlex
import sys

from conformance.cli.reporting import add_report_options, check_outputs, reported
from conformance.config.options import (
    CHOOSING,
    DEFAULT_TIMEOUT,
    JUDGING,
    add_log_option,
    declare,
    whole_number,
)
from conformance.model.case import BOTH
from conformance.reports.terminal import Terminal
from conformance.tools.probe.script import LONGEST_ROUND
from conformance.tools.probe.session import Probe, Wanted


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- PROGRAM [ARGS ...]"
    parser.epilog = (
        "In the program's words, {address}, {host}, {port}, {rank} and {world_size} are replaced."
        " TCPREDUCE_ADDR, RANK and WORLD_SIZE are set."
    )
    add = parser.add_argument
    add("--role", choices=BOTH, help="judge only this role (default: both)")
    length = whole_number(0, LONGEST_ROUND)
    add("--length", metavar="N", type=length, help="the elements of a round (default: learn it)")
    declare(add, {"timeout": {**CHOOSING["timeout"], "default": DEFAULT_TIMEOUT}})
    declare(add, {"strict": {**JUDGING["strict"], "help": "should rules and warnings gate too"}})
    add_log_option(add)
    add_report_options(parser)
    parser.set_defaults(execute=_execute, takes_program=True, seed=0)


def _execute(options: argparse.Namespace) -> int:
    check_outputs(options)
    terminal, subject = Terminal(sys.stdout), shlex.join(options.adapter)
    with reported(options, terminal, verbose=True, subject=subject) as run:
        terminal.say(subject, "bold")
        wanted = Wanted(
            options.adapter, options.role, options.length, options.timeout, options.shows_log
        )
        Probe(wanted, run, terminal.say, lambda result: terminal.case_ended(run, result)).judge()
    return run.exit_status
