"""Finds, reads and checks the scenario files that a run is given."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from conformance.config.textfile import read_text
from conformance.model.errors import NoVerdictError
from conformance.scenario.model import check
from conformance.scenario.parsing import ScenarioError, parse

_MOST_FILES = 5000
# Some editors append `.txt` to a file's name without asking.
_ENDING = re.compile(r"\.scenarios?(\.txt)?$", re.IGNORECASE)


def read_scenarios(paths: Sequence[str], *, may_be_empty: bool) -> dict[str, list[str]]:
    """Return `[path, text]` for each scenario file, keyed by a name that is safe in a case id."""
    files: dict[str, Path] = {}
    for given in paths:
        found = list(_named_files(given))
        if not (found or may_be_empty):
            raise NoVerdictError(f"{given} has no file whose name ends in .scenario")
        for name, path in found:
            if files.setdefault(name, path).resolve() != path.resolve():
                cause = f"{files[name]} and {path} would both be the case {name}"
                raise NoVerdictError(cause, "rename one of them")
    return {name: [str(path), _checked_text(path)] for name, path in files.items()}


def _named_files(given: str) -> Iterator[tuple[str, Path]]:
    if not given:
        raise NoVerdictError("the path of the scenarios is empty")
    if not os.path.isdir(given):  # noqa: PTH112 - `is_dir` raises if the name is too long
        yield _name(Path(given).name), Path(given)
        return
    for number, path in enumerate(_walk(Path(given))):
        if number == _MOST_FILES:
            raise NoVerdictError(f"{given} has more scenarios than the limit of {_MOST_FILES:,}")
        yield _name(path.name), path


def _walk(top: Path) -> Iterator[Path]:
    """Yield the scenario files under a folder, following links but visiting no folder twice.

    Hidden files and folders are skipped, because editors and version control keep copies there.
    """

    def refuse(error: OSError) -> None:
        raise NoVerdictError(f"cannot read {error.filename}: {error.strerror}")

    seen: set[str] = set()
    for folder, folders, names in os.walk(top, onerror=refuse, followlinks=True):
        is_new = os.path.realpath(folder) not in seen
        seen.add(os.path.realpath(folder))
        folders[:] = sorted(name for name in folders if is_new and not name.startswith("."))
        for name in sorted(names):
            if is_new and _ENDING.search(name) and not name.startswith("."):
                yield Path(folder, name)


def _name(file_name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", _ENDING.sub("", file_name)) or "-"


def _checked_text(path: Path) -> str:
    text = read_text(path)
    try:
        check(parse(text))
    except ScenarioError as error:
        raise NoVerdictError(f"{path}:{error.line}: {error.cause}", error.hint) from None
    return text
