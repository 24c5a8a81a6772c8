"""Copies the caller's environment, folder, `sys.path` and import hooks into a new process.

A new process is forked from a server that started earlier, so what it inherits is out of date. It
must take on the caller's *surroundings* before it imports any of the user's modules.
"""

import logging
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import current_process, get_start_method
from pickle import loads
from typing import Any

from conformance.system.unpatched import posix
from conformance.testing import import_set_up, patches, seeds, startup
from conformance.testing.imports import AroundImport, SourceFinder, after_import, loaded_sources
from conformance.testing.messages import RankAssignment
from conformance.testing.pickling import find, pack
from conformance.testing.preferences import Preferences
from conformance.testing.rank_coverage import CoverageSettings
from conformance.testing.shapes import Path


@dataclass(frozen=True)
class RankJob:
    """What a rank is sent in addition to its surroundings."""

    parcel: bytes
    preferences: Preferences
    coverage: CoverageSettings | None


class Surroundings:
    """The caller makes this snapshot, and each rank and survey process calls `enter` on it."""

    def __init__(self) -> None:
        self._now = dict(startup.ENVIRON), posix.getcwd()
        self._at_start = startup.VARIABLES, startup.FOLDER
        self._path, self._arguments = list(sys.path), list(sys.argv)
        self._umask = posix.umask(0o077)
        posix.umask(self._umask)
        self.sources = loaded_sources()
        self._set_ups = {
            name: set_up for name, set_up in import_set_up.by_module.items() if name in self.sources
        }
        self._early_values = patches.early_values()
        self._start_method = get_start_method(allow_none=True)
        self._authkey = bytes(current_process().authkey)
        self._warning_filters = []
        for entry in warnings.filters:
            with suppress(Exception):
                self._warning_filters.append(pack(entry))

    def enter(self, assignment: RankAssignment) -> None:
        self.set_environment(assignment, as_at_start=False)
        sys.path[:], sys.argv[:] = self._path, self._arguments
        os.umask(self._umask)
        sys.meta_path.insert(0, SourceFinder(self.sources, assignment.cache))
        contexts = {
            name: partial(import_set_up.repeated, set_up, assignment.cache)
            for name, set_up in self._set_ups.items()
        }
        sys.meta_path.insert(0, AroundImport(contexts))
        after_import(
            {name: partial(_assign, values) for name, values in self._early_values.items()}
        )
        multiprocessing.set_start_method(self._start_method, force=True)
        current_process().authkey = self._authkey
        logging.basicConfig(format="%(levelname)s %(name)s: %(message)s", force=True)
        seeds.reseed()

    def set_environment(self, assignment: RankAssignment, *, as_at_start: bool) -> None:
        variables, folder = self._at_start if as_at_start else self._now
        wanted = {**variables, **assignment.variables}
        for name in os.environ.keys() - wanted.keys():
            del os.environ[name]
        os.environ.update(wanted.items() - os.environ.items())
        time.tzset()
        tempfile.tempdir = None
        try:
            os.chdir(folder)
        except FileNotFoundError:
            # The folder in which the caller started may have been removed since.
            if not as_at_start:
                raise

    def filter_warnings(self) -> None:
        entries: list[Any] = []
        for packed in self._warning_filters:
            # A category that cannot be loaded here cannot be raised here either.
            with suppress(Exception):
                entries.append(loads(packed))
        warnings.resetwarnings()
        warnings.filters[:] = entries  # type: ignore[index]
        # Hypothesis runs in the caller, so `assume` would warn in a rank, although it works there.
        warnings.filterwarnings("ignore", "Using `(assume|reject)` outside a property-based test")


def _assign(values: list[tuple[Path, object]]) -> None:
    for path, value in values:
        # If the owner comes from another patch, that patch brings this value with it later.
        with suppress(LookupError, AttributeError):
            patches.apply(find(path[:-1]), path[-1], value, is_recorded=True)
