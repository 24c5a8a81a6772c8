"""Draws examples with Hypothesis. The same seed always gives the same examples."""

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
# Hypothesis favours integers near zero, which are all subnormal as floats. It also favours literals
# from the loaded modules, which differ between runs. A range that starts here contains neither.
_RANGE_START = 3**30
# The multiplier is odd, so exactly one integer of the range maps to each bit pattern.
_SCATTER = 0x9E3779B1

_any_word = st.integers(_RANGE_START, _RANGE_START + 2**32 - 1).map(
    lambda drawn: (drawn - _RANGE_START) * _SCATTER % 2**32
)
words = st.one_of(
    st.sampled_from(_EDGES + [edge | SIGN for edge in _EDGES]),
    # These two give values of similar size, near 1 and near 0. Only such values round or cancel in
    # a sum.
    _any_word.map(lambda word: word & 0x83FFFFFF | 0x3C000000),
    _any_word.map(lambda word: word & 0x80FFFFFF),
    _any_word,
)


def arrays(length: int) -> st.SearchStrategy[Bits]:
    """Return a strategy for arrays of any bits except signalling NaNs, which a port may quieten."""

    def quieten(drawn: list[int]) -> Bits:
        values = patterns(drawn)
        values[is_nan(values)] |= np.uint32(QUIET)
        return values

    return st.lists(words, min_size=length, max_size=length).map(quieten)


class Draw:
    """Draws one example's values, so that cases need not import Hypothesis."""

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
    """Call `check` on each example. If it raises, shrink the example and raise that error."""

    @hypothesis.seed(seed)
    # Every setting is explicit, so that no loaded Hypothesis profile changes the examples.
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
        # Hypothesis asks the garbage collector what refers to its random generator. The suite calls
        # `gc.freeze`, which hides those references and causes a false warning.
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
    """Return a folder for Hypothesis's caches, which would otherwise go in the working folder."""
    folder = tempfile.TemporaryDirectory(prefix="tcpreduce-")
    reaper().watch_folder(folder.name)
    atexit.register(folder.cleanup)
    return folder
