"""Examples from Hypothesis, which are the same for the same seed."""

import atexit
import functools
import tempfile
import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

import hypothesis
import numpy as np
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.errors import Flaky

from conformance.model.errors import NotRepeatableError
from conformance.spec.arrays import INFINITY, LARGEST, QUIET, SIGN, Bits, is_nan, patterns
from conformance.system.processes import reaper

Value = TypeVar("Value")

_EDGES = [0, 1, 0x007FFFFF, 0x00800000, 0x3F800000, LARGEST, INFINITY, INFINITY | QUIET]
# Hypothesis favours integers near zero, which as floats are all subnormal, and literals from
# whatever modules are loaded, which differ between runs. A range this far out has neither.
_RANGE_START = 3**30
_SCATTER = 0x9E3779B1  # Odd, so every pattern has one integer that maps to it.

_any_word = st.integers(_RANGE_START, _RANGE_START + 2**32 - 1).map(
    lambda drawn: (drawn - _RANGE_START) * _SCATTER % 2**32
)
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


class Draw:
    """The source of one example's values."""

    def __init__(self, data: st.DataObject) -> None:
        self.from_strategy = data.draw

    def integer(self, least: int, most: int) -> int:
        return self.from_strategy(st.integers(least, most))

    def distinct_integers(self, least: int, most: int, up_to: int) -> list[int]:
        return sorted(self.from_strategy(st.sets(st.integers(least, most), max_size=up_to)))

    def choice(self, options: Sequence[Value]) -> Value:
        return self.from_strategy(st.sampled_from(options))

    def permutation(self, values: Sequence[Value]) -> list[Value]:
        return self.from_strategy(st.permutations(values))

    def array(self, length: int) -> Bits:
        return self.from_strategy(arrays(length))

    def array_of_up_to(self, longest: int) -> Bits:
        return self.from_strategy(st.integers(0, longest).flatmap(arrays))


def for_each_example(check: Callable[[Draw], None], examples: int, seed: int) -> None:
    """Hypothesis shrinks an example for which `check` raises, and then raises that error."""

    @hypothesis.seed(seed)
    # Each is spelled out, since a profile of the user's or Hypothesis's own may be loaded.
    @hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        suppress_health_check=list(hypothesis.HealthCheck),
        report_multiple_bugs=False,
        print_blob=False,
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(st.data())
    def example(data: st.DataObject) -> None:
        check(Draw(data))

    with warnings.catch_warnings():
        # Hypothesis asks the collector who holds its generator, and ours is frozen.
        warnings.filterwarnings("ignore", "It looks like `register_random`")
        set_hypothesis_home_dir(_scratch_folder().name)
        try:
            example()
        except Flaky as error:
            raise NotRepeatableError from error
        finally:
            set_hypothesis_home_dir(None)


@functools.cache
def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """Hypothesis keeps caches even with no database, by default in the working folder."""
    folder = tempfile.TemporaryDirectory(prefix="tcpreduce-")
    reaper().watch_folder(folder.name)
    atexit.register(folder.cleanup)
    return folder
