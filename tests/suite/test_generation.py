"""The values that Hypothesis draws for the generated cases are varied and repeatable."""

import subprocess
import sys

import numpy as np
import pytest

DRAW = """
import hypothesis
from conformance.harness.generation import arrays

@hypothesis.seed(0)
@hypothesis.settings(max_examples=400, database=None, deadline=None, derandomize=False)
@hypothesis.given(arrays(16))
def show(values):
    print(*values)

show()
"""


def draw(folder, preamble=""):
    printed = subprocess.check_output([sys.executable, "-c", preamble + DRAW], cwd=folder)
    return np.array(printed.split(), dtype=np.uint32)


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    return draw(tmp_path_factory.mktemp("plain"))


def test_values_cover_signs_and_exponents(words):
    exponents = words >> 23 & 0xFF
    assert len(set(exponents)) > 140
    assert 0.3 < np.mean(words >> 31) < 0.7
    assert 0.1 < np.mean(exponents == 0) < 0.4
    assert np.mean((exponents > 0) & (exponents < 255)) > 0.5


def test_values_do_not_depend_on_the_modules_that_are_loaded(tmp_path, words):
    (tmp_path / "literals.py").write_text(f"SIZES = {list(range(1000, 1100))}\n")
    assert draw(tmp_path, "import literals").tolist() == words.tolist()
