"""Checks that tox's py311-lowest has installed each dependency's declared lower bound.

A resolver silently picks a later version if a lower bound cannot be met.
"""

from importlib.metadata import requires, version

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

DECLARED = [Requirement(text) for text in requires("tcpreduce")]
INSTALLED = [
    requirement
    for requirement in DECLARED
    if not requirement.marker or requirement.marker.evaluate({"extra": "test"})
]


@pytest.mark.parametrize("requirement", INSTALLED, ids=lambda requirement: requirement.name)
def test_the_declared_lower_bound_is_what_is_installed(requirement):
    bounds = [
        Version(clause.version) for clause in requirement.specifier if clause.operator == ">="
    ]
    assert [Version(version(requirement.name))] == bounds
