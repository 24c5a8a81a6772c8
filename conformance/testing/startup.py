"""Records the process's state on import of this package, which is before any fixture has run.

It also has two helpers that `seeds` needs at that time.
"""

import ast
import os
import sys
from io import FileIO
from typing import Any

from conformance.system.unpatched import posix

# This is the live mapping, in case a test replaces `os.environ`. `VARIABLES` is a copy.
ENVIRON = os.environ
VARIABLES = dict(ENVIRON)
FOLDER = posix.getcwd()
PATH = [str(entry) for entry in sys.path]
EXECUTABLE = sys.executable


def imported(name: str) -> Any:
    """Return the library if this process has imported it, or None if it is absent or a fake."""
    module = sys.modules.get(name)
    return module if type(getattr(module, "__file__", None)) is str else None


def statements_in(file: str | None) -> list[ast.stmt]:
    """Return the file's top-level statements, or none if it cannot be read or parsed."""
    try:
        with FileIO(file or "") as stream:
            return ast.parse(stream.read()).body
    except (OSError, SyntaxError, ValueError):
        return []
