"""The command's standard streams, which may be closed, full, or a pipe whose reader has gone."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any, TextIO, cast

from conformance.model.errors import NoVerdictError
from conformance.reports.escaping import printable


class ReaderGoneError(NoVerdictError):
    """The reader of standard output has seen enough, as `head` does. That needs no message."""


class _Output:
    """Standard output. A failed write ends the command with no verdict, whoever made it.

    Left to itself, argparse would ignore the failure, and rich would exit with status 1.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._explained():
            return self._stream.write(text)

    def flush(self) -> None:
        with self._explained():
            self._stream.flush()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Otherwise Python would complain again when it flushes the stream at exit.
            _point_at_nothing(self._stream.fileno())
            kind = ReaderGoneError if isinstance(error, BrokenPipeError) else NoVerdictError
            raise kind(f"cannot write to standard output: {error.strerror}") from None


@contextmanager
def guarded_streams() -> Iterator[None]:
    for descriptor, stream in enumerate((sys.stdin, sys.stdout, sys.stderr)):
        if stream is None:
            # The next file to be opened would take this number, and adapters would inherit it.
            _point_at_nothing(descriptor)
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
    """If standard error cannot be written either, only the exit status is left to tell."""
    try:
        print(printable(text), file=sys.stderr, flush=True)
    except OSError:
        with suppress(OSError):
            _point_at_nothing(sys.stderr.fileno())


def _point_at_nothing(descriptor: int) -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    if nothing != descriptor:
        os.dup2(nothing, descriptor)
        os.close(nothing)
    os.set_inheritable(descriptor, True)
