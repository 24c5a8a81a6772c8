"""Running `probe` in the test's own process, on a program with chosen quirks."""

import py_compile
import sys
from pathlib import Path

import pytest

from conformance.model.results import Run
from conformance.tools.probe.session import Probe, Wanted

PROGRAMS = Path(__file__).parent / "programs"
# Compiling it at each start would take as long as the rest of the start.
COMPILED = py_compile.compile(str(PROGRAMS / "rounds.py"), doraise=True)
PLACE = ["{host}:{port}", "{rank}", "{world_size}"]
COORDINATOR = {"role": "coordinator", "length": 20}
WORKER = {"role": "worker"}
# Faults that start with `late-` or `once-` show in the tenth of these.
MANY = ",".join(["4"] * 18)
# For a program that is known to hang. One that is only slow gets more time by itself.
BRIEF = {"timeout": 1}


def rounds(quirks="", lengths="20,0,20"):
    return [sys.executable, "-IS", COMPILED, *PLACE, lengths, *quirks.split()]


def probed(command, role=None, length=None, timeout=5, run=None, on_result=print):
    run = run or Run("program")
    Probe(Wanted(command, role, length, timeout), run, print, on_result).judge()
    return run


class FailedError(Exception):
    """Ends a probe whose first failure is all that a test asks about."""


def first_failure(command, **options):
    def stop_at_a_failure(result):
        if result.exit_status(strict=False):
            raise FailedError(result)

    with pytest.raises(FailedError) as raised:
        probed(command, on_result=stop_at_a_failure, **options)
    return raised.value.args[0]


def problems(run):
    return [result for result in run.results if result.is_problem]
