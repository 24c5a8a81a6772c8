"""Hypothesis as a driver of real processes: repeatable, and shrinking in bounded time."""

import atexit
import functools
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TypeVar

import hypothesis
import numpy as np
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.errors import Flaky

from conformance.harness.world import World
from conformance.model.violation import Violation, ViolationError
from conformance.spec.arrays import INFINITY, LARGEST, QUIET, SIGN, Bits, is_nan, patterns
from conformance.system.processes import reaper

Row = TypeVar("Row")

_THOROUGH_FACTOR = 25
_SHRINK_TIMEOUT_FRACTION = 0.02
_EDGES = [0, 1, 0x007FFFFF, 0x00800000, 0x3F800000, LARGEST, INFINITY, INFINITY | QUIET]
# Hypothesis favours integers near zero, which as floats are all subnormal, and literals from
# whatever modules are loaded, which differ between runs. A range this far out has neither.
_FAR = 3**30
_SCATTER = 0x9E3779B1  # Odd, so every pattern has one integer that maps to it.

_any_word = st.integers(_FAR, _FAR + 2**32 - 1).map(lambda far: (far - _FAR) * _SCATTER % 2**32)
words = st.one_of(
    st.sampled_from(_EDGES + [edge | SIGN for edge in _EDGES]),
    # Values of like size, near 1 and near 0, since only those round or cancel in a sum.
    _any_word.map(lambda word: word & 0x83FFFFFF | 0x3C000000),
    _any_word.map(lambda word: word & 0x80FFFFFF),
    _any_word,
)


def arrays(length: int) -> st.SearchStrategy[Bits]:
    """Any bit patterns but signalling NaNs, which a port may quieten."""

    def quieten(drawn: list[int]) -> Bits:
        values = patterns(drawn)
        values[is_nan(values)] |= np.uint32(QUIET)
        return values

    return st.lists(words, min_size=length, max_size=length).map(quieten)


def spell(values: Bits) -> str:
    return "[" + " ".join(f"{word:08x}" for word in values) + "]"


@functools.cache
def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """Hypothesis keeps caches even with no database, by default in the working folder."""
    folder = tempfile.TemporaryDirectory(prefix="tcpreduce-")
    reaper().watch_folder(folder.name)
    atexit.register(folder.cleanup)
    return folder


class _OutOfTime(BaseException):
    """Not an Exception, so that Hypothesis stops instead of shrinking it."""


class Search:
    """Runs one generated case. Its examples share the world's processes until one fails."""

    def __init__(self, world: World, seed: int, shrink_seconds: float) -> None:
        self.world = world
        self._seed = seed
        self._factor = _THOROUGH_FACTOR if world.thorough else 1
        self._shrink_seconds = shrink_seconds
        self._notes: list[str] = []
        self._smallest: Violation | None = None
        self._shrink_until = float("inf")

    def note(self, text: str) -> None:
        """Add to the description of the current example."""
        self._notes.append(text)

    def run(self, check: Callable[[st.DataObject], None], examples: int) -> None:
        @hypothesis.seed(self._seed)
        @self._settings(examples)
        @hypothesis.given(st.data())
        def example(data: st.DataObject) -> None:
            self._begin_example()
            with self._step():
                check(data)
                self.world.finish()

        self._drive(example)

    def run_table(
        self,
        rows: Iterable[Row],
        check: Callable[[Row], None],
        simplifications: Callable[[Row], Iterable[Row]],
        describe: Callable[[Row], str] = str,
    ) -> None:
        """For examples that are given. The first that fails is simplified while it still does."""

        def fails(row: Row) -> bool:
            self._begin_example()
            self.note(describe(row))
            with suppress(ViolationError), self._step():
                check(row)
                self.world.finish()
                return False
            return True

        def search() -> None:
            candidates = rows
            while (failing := next(filter(fails, candidates), None)) is not None:
                candidates = simplifications(failing)

        self._drive(search)

    def _begin_example(self) -> None:
        if time.monotonic() > self._shrink_until:
            raise _OutOfTime
        self._notes = []
        # Hypothesis may abandon an example between two draws.
        with self._step():
            self.world.finish()

    @contextmanager
    def _step(self) -> Iterator[None]:
        try:
            yield
        except (ViolationError, AssertionError) as error:
            violation, example = self.world.violation_of(error), "; ".join(self._notes)
            self.world.clear()
            if self._smallest is None:
                self._shrink_until = time.monotonic() + self._shrink_seconds
                if violation.kind == "hang":
                    # The case has failed. Short waits can now only make the example less exact.
                    self.world.loop.wait_scale = _SHRINK_TIMEOUT_FRACTION
            elif violation.kind == "hang" and self.world.loop.wait_scale < 1:
                example += " (shrunk from a hang of a whole timeout)"
            self._smallest = replace(violation, example=example)
            if not self._shrink_seconds or self.world.ports.was_stolen:
                raise _OutOfTime from None
            raise

    def _settings(self, examples: int) -> hypothesis.settings:
        # Each is spelled out, since a profile of the user's or Hypothesis's own may be loaded.
        return hypothesis.settings(
            max_examples=examples * self._factor,
            deadline=None,
            database=None,
            derandomize=False,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
            suppress_health_check=list(hypothesis.HealthCheck),
            report_multiple_bugs=False,
            print_blob=False,
            verbosity=hypothesis.Verbosity.quiet,
        )

    def _drive(self, test: Callable[[], None]) -> None:
        self._smallest, self._shrink_until = None, float("inf")
        set_hypothesis_home_dir(_scratch_folder().name)
        try:
            with warnings.catch_warnings():
                # Hypothesis asks the collector who holds its generator, and ours is frozen.
                warnings.filterwarnings("ignore", "It looks like `register_random`")
                test()
        except (ViolationError, AssertionError, Flaky, _OutOfTime):
            if self._smallest is None:
                raise
        finally:
            set_hypothesis_home_dir(None)
            self.world.loop.wait_scale = 1
        # A failure that does not repeat is still a failure.
        if self._smallest is not None:
            raise ViolationError(self._smallest)
