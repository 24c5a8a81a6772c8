"""Helpers that run `probe` in the test's own process, on tests/programs/rounds.py."""

import py_compile
import sys
from pathlib import Path

import pytest

from conformance.model.results import Run
from conformance.tools.probe.session import Probe, ProbeOptions

PROGRAMS = Path(__file__).parent / "programs"
# The program is compiled once, since compiling it would double the time of each start.
COMPILED = py_compile.compile(str(PROGRAMS / "rounds.py"), doraise=True)
PLACE = ["{host}:{port}", "{rank}", "{world_size}"]
COORDINATOR = {"role": "coordinator", "length": 20}
WORKER = {"role": "worker"}
# Eighteen rounds. Quirks that start with `late-` or `once-` show in the tenth.
MANY = ",".join(["4"] * 18)
# A short timeout, for a program that is known to hang. probe extends it for one that computes.
BRIEF = {"timeout": 1}


def rounds(quirks="", lengths="20,0,20"):
    """Return the command that starts rounds.py with these quirks and lengths of rounds."""
    return [sys.executable, "-IS", COMPILED, *PLACE, lengths, *quirks.split()]


def probed(command, role=None, length=None, timeout=5, run=None, on_result=print):
    run = run or Run("program")
    Probe(ProbeOptions(command, role, length, timeout), run, print, on_result).judge()
    return run


class FailedError(Exception):
    """Ends a probe at its first failure, to save time."""


def first_failure(command, **options):
    def stop_at_a_failure(result):
        if result.exit_status(strict=False):
            raise FailedError(result)

    with pytest.raises(FailedError) as raised:
        probed(command, on_result=stop_at_a_failure, **options)
    return raised.value.args[0]


def problems(run):
    return [result for result in run.results if result.is_problem]
