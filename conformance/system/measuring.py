"""coverage.py for a Python class, whose processes are forked and so miss its start-up hook."""

import os
import sys
from pathlib import Path
from typing import Any

_FILE, _CONFIG = VARIABLES = "COVERAGE_PROCESS_START", "COVERAGE_PROCESS_CONFIG"


def running_coverage() -> Any:
    coverage = sys.modules.get("coverage")
    return coverage.Coverage.current() if hasattr(coverage, "Coverage") and coverage else None


def coverage_variables() -> dict[str, str]:
    """Those that are set, in a form that holds in any working folder."""
    variables = {name: os.environ[name] for name in VARIABLES if os.environ.get(name)}
    if _FILE in variables:
        variables[_FILE] = str(Path(variables[_FILE]).absolute())
    return variables


def variables_to_measure_children() -> dict[str, str]:
    """Empty unless this process is measured, or is told to have its children measured."""
    if variables := coverage_variables():
        return variables
    # coverage.py has had `serialize` since 7.10.
    if (running := running_coverage()) and hasattr(running.config, "serialize"):
        config = running.config.copy()
        config.parallel = True
        return {_CONFIG: config.serialize()}
    return {}


def start_measuring() -> None:
    """In a child, once it is in its working folder. The data is saved by an exit handler."""
    if coverage_variables():
        import coverage

        coverage.process_startup()
