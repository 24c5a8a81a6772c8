"""Helpers for the tests of both packages."""

import os
import shutil

import pytest


def require_program(name):
    """Return a program's path. Without it, skip the test, or fail it in CI."""
    path = shutil.which(name)
    if path is None:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"{name} is not installed")
    return path
