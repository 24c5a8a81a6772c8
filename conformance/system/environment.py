"""Temporary changes to this process's environment variables."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def changed_environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    """None removes a variable. Afterwards, the whole environment is as it was."""
    before = dict(os.environ)
    _replace_with({**before, **changes})
    try:
        yield
    finally:
        _replace_with(before)


def _replace_with(variables: Mapping[str, str | None]) -> None:
    os.environ.clear()
    os.environ.update({name: value for name, value in variables.items() if value is not None})
