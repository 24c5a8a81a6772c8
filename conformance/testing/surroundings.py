"""The state of the test's process that a rank takes on. The fork server's own is stale."""

import logging
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import warnings
from contextlib import suppress
from typing import Any

from conformance.testing.crossing import pack
from conformance.testing.imports import SourceFinder, loaded_sources


class Surroundings:
    """Made in the parent, and entered in each rank."""

    def __init__(self, variables: dict[str, str], cache: str) -> None:
        self._environment = {**os.environ, **variables}
        self._finder = SourceFinder(loaded_sources(), cache)
        self._start_method = multiprocessing.get_start_method(allow_none=True)
        loggers = {"": logging.root, **logging.root.manager.loggerDict}
        self._log_levels = {
            name: logger.level
            for name, logger in loggers.items()
            if isinstance(logger, logging.Logger) and (logger.level or not name)
        }
        self._warning_filters = []
        for entry in warnings.filters:
            with suppress(Exception):
                self._warning_filters.append(pack(entry))

    def enter(self) -> None:
        os.environ.clear()
        os.environ.update(self._environment)
        time.tzset()
        tempfile.tempdir = None
        sys.meta_path.insert(0, self._finder)
        multiprocessing.set_start_method(self._start_method, force=True)
        logging.basicConfig(format="%(levelname)s %(name)s: %(message)s", force=True)
        for name, level in self._log_levels.items():
            logging.getLogger(name).setLevel(level)
        _reseed()

    def filter_warnings(self) -> None:
        entries: list[Any] = []
        for packed in self._warning_filters:
            # A category that cannot be loaded here cannot be raised here either.
            with suppress(Exception):
                entries.append(pickle.loads(packed))
        warnings.resetwarnings()
        warnings.filters[:] = entries  # type: ignore[index]
        # The parent runs Hypothesis, and gets the rejection from us.
        warnings.filterwarnings("ignore", "Using `(assume|reject)` outside a property-based test")


def _reseed() -> None:
    """Ranks that began with the same random weights would hide a missing broadcast."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
