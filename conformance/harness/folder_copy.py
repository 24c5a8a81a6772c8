"""Copies the working folder for `probe`, so that the false sums that it sends spoil no file."""

import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from conformance.model.errors import NoVerdictError

_MOST_BYTES, _MOST_FILES = 2**30, 50_000
# A tool's folder is large and holds no results, so it is linked instead of copied. It is recognised
# by its name, or by a file in it.
_TOOL_FOLDERS = (".git", "node_modules", "__pycache__")
_TOOL_FILES = ("CACHEDIR.TAG", "pyvenv.cfg", "conda-meta")


class FolderCopy:
    """A temporary copy of a folder, which is empty until `restore` is called.

    The copy's parent folders hold links to their real entries, so a path such as `../data` works.
    """

    def __init__(self, original: Path) -> None:
        self._original = original
        # A shell's $PWD may spell the folder through a symbolic link.
        logical = os.environ.get("PWD", "")
        spellings = re.escape(str(original))
        if Path(logical).is_absolute() and Path(logical).resolve() == original:
            spellings += f"|{re.escape(logical)}"
        self._absolute_path = re.compile(rf"(?<![\w./-])(?:{spellings})(?![^/:,\s'\"])")
        self._entries = _entries_within_limits(original)
        self._temporary = tempfile.TemporaryDirectory(prefix="tcpreduce-probe-")
        root = Path(self._temporary.name).resolve()
        self.path = root / original.relative_to(original.anchor)
        self.path.mkdir(parents=True, exist_ok=True)
        for real, mirror in zip(original.parents, self.path.parents, strict=False):
            # A parent folder may not be readable.
            with suppress(PermissionError):
                for entry in real.iterdir():
                    if not os.path.lexists(mirror / entry.name):
                        (mirror / entry.name).symlink_to(entry)
        self._stamps: dict[Path, tuple[int, ...]] = {}

    def redirect(self, text: str) -> str:
        """Make each absolute path into the original folder point into the copy."""
        return self._absolute_path.sub(lambda _: str(self.path), text)

    def restore(self) -> None:
        """Make the copy match the original, so that no run resumes from an earlier checkpoint."""
        self.path.mkdir(exist_ok=True)
        for name, status in list(_walk(self.path)):
            path = self.path / name
            if self._stamps.get(name) == _stamp(status):
                continue
            if not stat.S_ISDIR(status.st_mode):
                path.unlink(missing_ok=True)
            elif not _belongs_to_a_tool(path):
                shutil.rmtree(path, ignore_errors=True)
        for name in self._entries:
            if not os.path.lexists(self.path / name):
                self._copy(self._original / name, self.path / name)
                self._stamps[name] = _stamp((self.path / name).lstat())

    def remove(self) -> None:
        self._temporary.cleanup()

    def _copy(self, source: Path, target: Path) -> None:
        if source.is_symlink():
            target.symlink_to(self.redirect(str(source.readlink())))
        elif source.is_file() and os.access(source, os.R_OK):
            shutil.copy2(source, target)
        elif _is_copied_folder(source):
            target.mkdir()
        else:
            target.symlink_to(source)


def _entries_within_limits(folder: Path) -> list[Path]:
    names, size = [], 0
    for name, status in _walk(folder):
        names.append(name)
        size += status.st_size
        if size > _MOST_BYTES or len(names) > _MOST_FILES:
            cause = (
                "probe runs the program in a copy of the working folder, to protect its files,"
                f" and {folder} holds more than {_MOST_BYTES >> 30} GiB or {_MOST_FILES:,} files"
            )
            hint = "run probe in a smaller folder, with absolute paths for what the program reads"
            raise NoVerdictError(cause, hint)
    return names


def _walk(root: Path, below: Path = Path()) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield each entry's path relative to `root` and its status, a folder before its contents."""
    for path in (root / below).iterdir():
        with suppress(FileNotFoundError):
            status = path.lstat()
            yield below / path.name, status
            if stat.S_ISDIR(status.st_mode) and _is_copied_folder(path):
                yield from _walk(root, below / path.name)


def _is_copied_folder(path: Path) -> bool:
    return path.is_dir() and os.access(path, os.R_OK | os.X_OK) and not _belongs_to_a_tool(path)


def _belongs_to_a_tool(folder: Path) -> bool:
    return folder.name in _TOOL_FOLDERS or any(
        os.path.lexists(folder / name) for name in _TOOL_FILES
    )


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    """Return a value that changes when the entry is modified. A folder's contents do not count."""
    if stat.S_ISDIR(status.st_mode):
        return (status.st_ino,)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_mode
