"""Measures the lines that run in a rank, and adds them to the caller's coverage.py data."""

import atexit
import contextlib
import warnings
from dataclasses import dataclass
from typing import Any

from conformance.system.measuring import running_coverage
from conformance.testing.messages import Covered

_OPTIONS = (
    *("branch", "cover_pylib", "include", "omit", "relative_files"),
    *("source", "source_dirs", "source_pkgs"),
)


@dataclass(frozen=True)
class CoverageSettings:
    options: dict[str, Any]
    # Paths in the options are relative to this folder, where the caller's measurement began.
    folder: str


def current_settings() -> CoverageSettings | None:
    """Return the settings of the caller's measurement, or None if it is not being measured."""
    if (running := running_coverage()) is None:
        return None
    from coverage.exceptions import CoverageException
    from coverage.files import relative_directory

    options = {}
    for name in _OPTIONS:
        # An older release of coverage.py lacks some of the options.
        with contextlib.suppress(CoverageException):
            options[name] = running.get_option(f"run:{name}")
    return CoverageSettings(options, relative_directory())


class RankCoverage:
    """The measurement of coverage inside one rank."""

    def __init__(self, settings: CoverageSettings | None) -> None:
        # If the project measures its subprocesses, this process is already being measured.
        self._inherited = running_coverage()
        self._own = None
        if self._inherited:
            # `so_far` saves the data. coverage.py's exit handler would save it again, with the
            # test's patches in force.
            atexit.unregister(self._inherited._atexit)
        if settings and not self._inherited:
            from coverage import Coverage

            with contextlib.chdir(settings.folder), warnings.catch_warnings(action="ignore"):
                self._own = Coverage(data_file=None, config_file=False)
                for name, value in settings.options.items():
                    self._own.set_option(f"run:{name}", value)
                self._own.start()

    @property
    def is_running(self) -> bool:
        return bool(self._inherited or self._own)

    def so_far(self) -> Covered:
        """Return the coverage to send to the caller. An inherited measurement is saved instead."""
        with warnings.catch_warnings(action="ignore"):
            if self._inherited:
                self._inherited.save()
            if not self._own:
                return {}
            data = self._own.get_data()
        read = data.arcs if data.has_arcs() else data.lines
        return {file: covered for file in data.measured_files() if (covered := read(file))}


def add_to_current(covered: Covered) -> None:
    if covered and (running := running_coverage()):
        # `get_data` warns about modules that have not been measured yet.
        with warnings.catch_warnings(action="ignore"):
            data = running.get_data()
        add = data.add_arcs if running.get_option("run:branch") else data.add_lines
        add(covered)
