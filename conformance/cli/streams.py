"""Handles standard streams that are closed, on a full disk, or a pipe without a reader."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any, TextIO, cast

from conformance.model.errors import NoVerdictError
from conformance.reports.escaping import printable


class ReaderGoneError(NoVerdictError):
    """The reader of standard output, such as `head`, has closed the pipe. No message is printed."""


class _Output:
    """Wraps standard output, so that any failed write ends the command with no verdict.

    Without it, argparse would ignore the failure, and rich would exit with status 1.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._as_no_verdict():
            return self._stream.write(text)

    def flush(self) -> None:
        with self._as_no_verdict():
            self._stream.flush()

    @contextmanager
    def _as_no_verdict(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Otherwise Python would complain again when it flushes the stream at exit.
            _redirect_to_devnull(self._stream.fileno())
            kind = ReaderGoneError if isinstance(error, BrokenPipeError) else NoVerdictError
            raise kind(f"cannot write to standard output: {error.strerror}") from None


@contextmanager
def guarded_streams() -> Iterator[None]:
    """Open /dev/null for each closed standard stream, and wrap standard output in `_Output`."""
    for descriptor, stream in enumerate((sys.stdin, sys.stdout, sys.stderr)):
        if stream is None:
            # The next file to be opened would take this number, and adapters would inherit it.
            _redirect_to_devnull(descriptor)
        elif descriptor and hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    sys.stderr = sys.stderr or os.fdopen(2, "w", closefd=False)
    if sys.stdout is None:
        raise NoVerdictError("standard output is closed; to discard it, add >/dev/null")
    with redirect_stdout(cast(TextIO, _Output(sys.stdout))):
        try:
            yield
        finally:
            sys.stdout.flush()


def complain(text: str) -> None:
    """Print to standard error, and ignore a failure to do so."""
    try:
        print(printable(text), file=sys.stderr, flush=True)
    except OSError:
        with suppress(OSError):
            _redirect_to_devnull(sys.stderr.fileno())


def _redirect_to_devnull(descriptor: int) -> None:
    devnull = os.open(os.devnull, os.O_RDWR)
    if devnull != descriptor:
        os.dup2(devnull, descriptor)
        os.close(devnull)
    os.set_inheritable(descriptor, True)
