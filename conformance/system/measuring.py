"""Starts coverage.py in the adapters of a Python class.

These adapters are forked, so they never run the hook that starts coverage.py in a new interpreter.
"""

import os
import sys
from pathlib import Path
from typing import Any

_FILE, _CONFIG = "COVERAGE_PROCESS_START", "COVERAGE_PROCESS_CONFIG"
VARIABLES = (_FILE, _CONFIG)


def running_coverage() -> Any:
    """Return the `Coverage` object that is measuring this process, or None."""
    coverage: Any = sys.modules.get("coverage")
    return coverage.Coverage.current() if hasattr(coverage, "Coverage") else None


def coverage_variables() -> dict[str, str]:
    """Return those of coverage.py's variables that are set, with the path made absolute."""
    variables = {name: os.environ[name] for name in VARIABLES if os.environ.get(name)}
    if _FILE in variables:
        variables[_FILE] = str(Path(variables[_FILE]).absolute())
    return variables


def variables_to_measure_children() -> dict[str, str]:
    """Return the variables that turn coverage.py on in a child.

    There are none unless this process is measured, or its environment asks to measure children.
    """
    if variables := coverage_variables():
        return variables
    # coverage.py has had `serialize` since 7.10.
    if (running := running_coverage()) and hasattr(running.config, "serialize"):
        config = running.config.copy()
        config.parallel = True
        return {_CONFIG: config.serialize()}
    return {}


def start_measuring() -> None:
    """Start coverage.py in a forked child, if the environment asks for that.

    Call this once the child is in its working folder. An exit handler saves the data.
    """
    if coverage_variables():
        import coverage

        coverage.process_startup()
