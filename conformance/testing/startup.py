"""This process as it was when it imported the package, which under pytest is before any fixture."""

import ast
import os
import sys
from io import FileIO
from typing import Any

from conformance.system.unpatched import posix

# The mapping itself, in case a test puts another in its place.
ENVIRON = os.environ
VARIABLES = dict(ENVIRON)
FOLDER = posix.getcwd()
PATH = [str(entry) for entry in sys.path]
EXECUTABLE = sys.executable


def imported(name: str) -> Any:
    """A library that this process has imported, or None. A fake of it does not count."""
    module = sys.modules.get(name)
    return module if type(getattr(module, "__file__", None)) is str else None


def statements_in(file: str | None) -> list[ast.stmt]:
    try:
        with FileIO(file or "") as stream:
            return ast.parse(stream.read()).body
    except (OSError, SyntaxError, ValueError):
        return []
