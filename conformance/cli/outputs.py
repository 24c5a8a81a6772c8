"""Writing a file that the command is asked for, so that no file of the user's is lost."""

import errno
import os
import shutil
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import combinations
from pathlib import Path

from conformance.cli.output_kinds import Kind
from conformance.config.textfile import read_text
from conformance.model.errors import NoVerdictError

# Several times the size of the largest report.
_LARGEST_OUTPUT = 2**27


def require_writable(paths: Sequence[Path]) -> None:
    """Refuse now what would fail after the run."""
    with ExitStack() as stack:
        # While they all exist, the file system itself says which names are one file.
        for path in paths:
            stack.enter_context(_tried_out(path))
        for first, second in combinations(paths, 2):
            if first.samefile(second) and not first.is_char_device():
                also = "" if first == second else f", also as {second}"
                hint = "each output needs a file of its own"
                raise NoVerdictError(f"{first} is given twice{also}", hint)


def require_replaceable(path: Path, kind: Kind) -> None:
    """An output replaces only an empty file, or an earlier output of its kind."""
    if not is_stored(path):
        return
    # A file that cannot be read as text is not ours.
    with suppress(NoVerdictError):
        text = read_text(path, _LARGEST_OUTPUT).strip()
        if not text or kind.recognises(text):
            return
    cause = f"cannot write {path}: it is neither empty nor an earlier {kind.name}"
    raise NoVerdictError(cause, "name another file, or delete this one first")


@contextmanager
def _tried_out(path: Path) -> Iterator[None]:
    """Open the file for writing. A new file exists only within the block."""
    with _explained(path):
        if path.is_dir():
            raise NoVerdictError(f"cannot write {path}: it is a folder")
        folder = path.absolute().parent
        if not folder.is_dir():
            cause = f"cannot write {path}: there is no folder {folder}"
            raise NoVerdictError(cause, "create it first")
        is_new = not path.exists()
        # Permission bits do not tell of a read-only mount or a name that is too long.
        if is_new or is_stored(path) or not os.access(path, os.W_OK):
            path.open("a").close()
    try:
        yield
    finally:
        if is_new:
            path.resolve().unlink(missing_ok=True)


def is_stored(path: Path) -> bool:
    """Whether it has content to replace, unlike a device, a pipe or our redirected output."""
    return path.is_file() and _open_descriptor(path) is None


def write_output(path: Path, kind: Kind, text: str) -> None:
    # Something else, such as the port's build, may have written there since the run began.
    require_replaceable(path, kind)
    write_text(path, text)


def write_text(path: Path, text: str) -> None:
    """Replace the file whole or not at all, whatever it holds."""
    data = text.encode(errors="backslashreplace")
    with _explained(path):
        if (descriptor := _open_descriptor(path)) is not None:
            # Opening it again would empty a log that the shell is appending to.
            sys.stdout.flush()
            _write_all(descriptor, data)
        elif path.exists() and not path.is_file():
            path.write_bytes(data)
        else:
            try:
                _replace(Path(os.path.realpath(path)), data)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT) or not path.exists():
                    raise
                # Its folder is read-only, or it is another user's file, or a mount of its own.
                _overwrite(path, data)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NoVerdictError(f"cannot write {path}: {error.strerror}") from None


def _open_descriptor(path: Path) -> int | None:
    with suppress(OSError, ValueError):
        is_numbered = path.parent.resolve() == Path("/dev/fd").resolve()
        for descriptor in [int(path.name)] if is_numbered else [1, 2]:
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                # A device such as /dev/null may be there for reading only, and is safe to open.
                return None if path.is_char_device() else descriptor
    return None


def _replace(target: Path, data: bytes) -> None:
    draft = target.with_name(f".tcpreduce-{uuid.uuid4().hex}")
    file = draft.open("xb", buffering=0)
    try:
        with file:
            if target.exists():
                old = target.stat()
                shutil.copystat(target, draft)
                os.fchown(file.fileno(), old.st_uid, old.st_gid)
            _write_all(file.fileno(), data)
            # Some file systems tell of a full disk only now.
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _overwrite(path: Path, data: bytes) -> None:
    """First add the data at the end, so that the old content is touched only if there is room."""
    descriptor = os.open(path, os.O_WRONLY)
    size = os.lseek(descriptor, 0, os.SEEK_END)
    try:
        _write_all(descriptor, data)
        os.fsync(descriptor)
        os.lseek(descriptor, 0, os.SEEK_SET)
        _write_all(descriptor, data)
        size = len(data)
    finally:
        os.ftruncate(descriptor, size)
        os.close(descriptor)


def _write_all(descriptor: int, data: bytes) -> None:
    with open(descriptor, "wb", closefd=False) as stream:
        stream.write(data)
