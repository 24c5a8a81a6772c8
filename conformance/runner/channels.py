"""News between xdist's controller and its workers."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any


def tell(channels: Iterable[Any], news: object) -> None:
    for channel in channels:
        # A worker that has finished has closed its end.
        with suppress(OSError):
            channel.send(news)
