"""Lines that run in a rank count towards the parent's coverage, with no configuration."""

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
    # Where the measurement began. Paths in the options are relative to it.
    folder: str


def current_settings() -> CoverageSettings | None:
    if (running := running_coverage()) is None:
        return None
    from coverage.exceptions import CoverageException
    from coverage.files import relative_directory

    options = {}
    for name in _OPTIONS:
        # An older release lacks some.
        with contextlib.suppress(CoverageException):
            options[name] = running.get_option(f"run:{name}")
    return CoverageSettings(options, relative_directory())


class RankCoverage:
    """A rank's side."""

    def __init__(self, settings: CoverageSettings | None) -> None:
        # A project that measures its subprocesses has been measuring this one from the start.
        self._inherited = running_coverage()
        self._own = None
        if self._inherited:
            # `so_far` saves the data. This handler would do so under the test's patches.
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
        with warnings.catch_warnings(action="ignore"):
            if self._inherited:
                self._inherited.save()
            if not self._own:
                return {}
            data = self._own.get_data()
        read = data.arcs if data.has_arcs() else data.lines
        return {file: found for file in data.measured_files() if (found := read(file))}


def add_to_current(covered: Covered) -> None:
    if covered and (running := running_coverage()):
        # It would warn of whatever has not been measured so far.
        with warnings.catch_warnings(action="ignore"):
            data = running.get_data()
        (data.add_arcs if running.get_option("run:branch") else data.add_lines)(covered)
