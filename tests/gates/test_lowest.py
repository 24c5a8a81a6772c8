"""For tox's py311-lowest. A resolver moves up without a word if a lower bound cannot be met."""

from importlib.metadata import requires, version

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

DECLARED = [Requirement(text) for text in requires("tcpreduce")]
INSTALLED = [it for it in DECLARED if not it.marker or it.marker.evaluate({"extra": "test"})]


@pytest.mark.parametrize("requirement", INSTALLED, ids=lambda it: it.name)
def test_the_declared_lower_bound_is_what_is_installed(requirement):
    bounds = [Version(it.version) for it in requirement.specifier if it.operator == ">="]
    assert [Version(version(requirement.name))] == bounds
