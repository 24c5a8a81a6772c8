"""Temporary changes to this process's environment variables."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def changed_environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    """Apply `changes`, in which None removes a variable. Restore the whole environment on exit."""
    before = dict(os.environ)
    _replace_with({**before, **changes})
    try:
        yield
    finally:
        _replace_with(before)


def _replace_with(variables: Mapping[str, str | None]) -> None:
    os.environ.clear()
    os.environ.update({name: value for name, value in variables.items() if value is not None})
