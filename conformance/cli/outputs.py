"""Writes the command's output files without destroying or truncating a file of the user's.

A file is replaced by renaming a temporary file over it, or in place if that is not allowed.
Devices, pipes and the command's own redirected streams are simply written to.
"""

import errno
import os
import shutil
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import combinations
from pathlib import Path

from conformance.cli.output_kinds import OutputKind
from conformance.config.textfile import read_text
from conformance.model.errors import NoVerdictError

# This is several times the size of the largest report.
_LARGEST_OUTPUT = 2**27


def require_writable(paths: Sequence[Path]) -> None:
    """Check before the run that each path can be written, and that no two are the same file."""
    with ExitStack() as stack:
        # `samefile` needs all the files to exist at the same time.
        for path in paths:
            stack.enter_context(_test_opened(path))
        for first, second in combinations(paths, 2):
            if first.samefile(second) and not first.is_char_device():
                also = "" if first == second else f", also as {second}"
                hint = "each output needs a file of its own"
                raise NoVerdictError(f"the output file {first} is given twice{also}", hint)


def require_replaceable(path: Path, kind: OutputKind) -> None:
    """Refuse an existing file unless it is empty, or an earlier output of this kind."""
    if not is_ordinary_file(path):
        return
    # A file that cannot be read as text is not an earlier output.
    with suppress(NoVerdictError):
        text = read_text(path, _LARGEST_OUTPUT).strip()
        if not text or kind.recognises(text):
            return
    cause = f"cannot write {path}: it is neither empty nor an earlier {kind.name}"
    raise NoVerdictError(cause, "name another file, or delete this one first")


@contextmanager
def _test_opened(path: Path) -> Iterator[None]:
    """Check that the path can be opened for writing. A file that this creates is removed after."""
    with _as_write_error(path):
        if path.is_dir():
            raise NoVerdictError(f"cannot write {path}: it is a folder")
        folder = path.absolute().parent
        if not folder.is_dir():
            cause = f"cannot write {path}: there is no folder {folder}"
            raise NoVerdictError(cause, "create it first")
        is_new = not path.exists()
        # Only opening reveals a read-only mount or a name that is too long. A writable pipe is
        # not opened, because that could block.
        if is_new or is_ordinary_file(path) or not os.access(path, os.W_OK):
            path.open("a").close()
    try:
        yield
    finally:
        if is_new:
            path.resolve().unlink(missing_ok=True)


def is_ordinary_file(path: Path) -> bool:
    """True if the path is a regular file, and not the target of one of the command's streams."""
    return path.is_file() and _inherited_descriptor(path) is None


def write_output(path: Path, kind: OutputKind, text: str) -> None:
    # Something else, such as the port's build, may have written there since the run began.
    require_replaceable(path, kind)
    write_text(path, text)


def write_text(path: Path, text: str) -> None:
    """Replace the file completely or not at all, without checking what it holds."""
    data = text.encode(errors="backslashreplace")
    with _as_write_error(path):
        if (descriptor := _inherited_descriptor(path)) is not None:
            # Opening the path again would truncate a log that the shell is appending to.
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
                # A read-only folder, another owner or a bind mount can prevent the replacement.
                _overwrite(path, data)


@contextmanager
def _as_write_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NoVerdictError(f"cannot write {path}: {error.strerror}") from None


def _inherited_descriptor(path: Path) -> int | None:
    """Return the open descriptor that the path refers to: 1, 2, or N for `/dev/fd/N`."""
    with suppress(OSError, ValueError):
        is_numbered = path.parent.resolve() == Path("/dev/fd").resolve()
        for descriptor in [int(path.name)] if is_numbered else [1, 2]:
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                # The descriptor of a device may be read-only, and a device is safe to open again.
                return None if path.is_char_device() else descriptor
    return None


def _replace(target: Path, data: bytes) -> None:
    temporary = target.with_name(f".tcpreduce-{uuid.uuid4().hex}")
    file = temporary.open("xb", buffering=0)
    try:
        with file:
            if target.exists():
                old = target.stat()
                shutil.copystat(target, temporary)
                os.fchown(file.fileno(), old.st_uid, old.st_gid)
            _write_all(file.fileno(), data)
            # Some file systems report a full disk only on fsync.
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _overwrite(path: Path, data: bytes) -> None:
    """Write the file in place. The data is appended first, so a full disk loses no old content."""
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
