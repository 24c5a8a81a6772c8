"""What a new process takes on before it imports anything. Its fork server's own is stale."""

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
    parcel: bytes
    preferences: Preferences
    coverage: CoverageSettings | None


class Surroundings:
    """Made in the caller, and entered in each rank."""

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
        self._key = bytes(current_process().authkey)
        self._warning_filters = []
        for entry in warnings.filters:
            with suppress(Exception):
                self._warning_filters.append(pack(entry))

    def enter(self, place: RankAssignment) -> None:
        self.set_environment(place, as_at_start=False)
        sys.path[:], sys.argv[:] = self._path, self._arguments
        os.umask(self._umask)
        sys.meta_path.insert(0, SourceFinder(self.sources, place.cache))
        contexts = {
            name: partial(import_set_up.repeated, set_up, place.cache)
            for name, set_up in self._set_ups.items()
        }
        sys.meta_path.insert(0, AroundImport(contexts))
        after_import({name: partial(_assign, found) for name, found in self._early_values.items()})
        multiprocessing.set_start_method(self._start_method, force=True)
        current_process().authkey = self._key
        logging.basicConfig(format="%(levelname)s %(name)s: %(message)s", force=True)
        seeds.reseed()

    def set_environment(self, place: RankAssignment, *, as_at_start: bool) -> None:
        variables, folder = self._at_start if as_at_start else self._now
        wanted = {**variables, **place.variables}
        for name in os.environ.keys() - wanted.keys():
            del os.environ[name]
        os.environ.update(wanted.items() - os.environ.items())
        time.tzset()
        tempfile.tempdir = None
        with suppress(*[FileNotFoundError] if as_at_start else []):
            os.chdir(folder)

    def filter_warnings(self) -> None:
        entries: list[Any] = []
        for packed in self._warning_filters:
            # A category that cannot be loaded here cannot be raised here either.
            with suppress(Exception):
                entries.append(loads(packed))
        warnings.resetwarnings()
        warnings.filters[:] = entries  # type: ignore[index]
        # The caller runs Hypothesis, and gets the rejection from us.
        warnings.filterwarnings("ignore", "Using `(assume|reject)` outside a property-based test")


def _assign(values: list[tuple[Path, object]]) -> None:
    for path, value in values:
        # If another patch has made its owner, the value comes later, with that patch.
        with suppress(LookupError, AttributeError):
            patches.apply(find(path[:-1]), path[-1], value, is_stated=True)
