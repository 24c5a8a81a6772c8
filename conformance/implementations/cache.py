"""Runs build tools, and keeps their output in the user's cache folder."""

import hashlib
import os
import shlex
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import filelock
import platformdirs

from conformance.model.errors import NoVerdictError
from conformance.system.builds import run_build

Announce = Callable[[str], None]

CACHE_VARIABLE = "TCPREDUCE_CACHE_DIR"
_SHOWN_OUTPUT_LINES = 30


def cache_folder() -> Path:
    chosen = os.environ.get(CACHE_VARIABLE)
    return Path(chosen).absolute() if chosen else platformdirs.user_cache_path("tcpreduce")


def cached(name: str, ingredients: Sequence[bytes], make: Callable[[Path], None]) -> Path:
    """Return the cache folder for these ingredients, first calling `make` to fill it if it is new.

    `make` runs under a file lock, in a temporary folder that is renamed once it is complete. So
    neither a concurrent run nor an interrupted build ever leaves a partial folder in its place.
    """
    digest = hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in ingredients))
    root = cache_folder()
    folder = root / f"{name}-{digest.hexdigest()[:16]}"
    if folder.is_dir():
        return folder
    try:
        root.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(root / f"{name}.lock"):
            if not folder.is_dir():
                with tempfile.TemporaryDirectory(dir=root, prefix="unfinished-") as workplace:
                    draft = Path(workplace, "draft")
                    draft.mkdir()
                    make(draft)
                    draft.rename(folder)
    except OSError as error:
        hint = f"set {CACHE_VARIABLE} to a folder that you can write"
        raise NoVerdictError(f"cannot build {name} in {root}: {error}", hint) from None
    return folder


def require_tool(tool: str, purpose: str, hint: str) -> str:
    path = shutil.which(tool)
    if path is None:
        raise NoVerdictError(f"{purpose} needs `{tool}`, which is not on the PATH", hint)
    return path


def run_tool(
    command: Sequence[str],
    folder: Path | str | None,
    hint: str = "",
    environment: Mapping[str, str] | None = None,
) -> str:
    """Run a build step, and return what it printed."""
    try:
        status, output = run_build(command, folder, environment or {})
    except OSError as error:
        raise NoVerdictError(f"cannot run `{shlex.join(command)}`: {error.strerror}") from None
    if status:
        tail = "\n".join(output.splitlines()[-_SHOWN_OUTPUT_LINES:])
        cause = f"`{shlex.join(command)}` failed with status {status}"
        raise NoVerdictError(cause, hint, tail)
    return output
