"""Files that the command is asked to write."""

import os
from pathlib import Path

from conformance.model.errors import NoVerdictError


def require_writable(path: Path) -> None:
    """Refuse now what would fail after the run, and create nothing."""
    if path.is_dir():
        raise NoVerdictError(f"cannot write {path}: it is a folder")
    folder = path.absolute().parent
    if not folder.is_dir():
        raise NoVerdictError(f"cannot write {path}: there is no folder {folder}", "create it first")
    try:
        # Permission bits do not tell of a read-only mount or a name that is too long.
        if not path.exists():
            path.touch()
            path.resolve().unlink()
        elif path.is_file() or not os.access(path, os.W_OK):
            path.open("a").close()
    except OSError as error:
        raise NoVerdictError(f"cannot write {path}: {error.strerror}") from None


def write_output(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise NoVerdictError(f"cannot write {path}: {error.strerror}") from None
