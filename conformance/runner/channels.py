"""News between the processes of a session: its controller, its workers and the background."""

import base64
import pickle
from collections.abc import Iterable
from contextlib import suppress
from typing import Any


def packed(news: object) -> str:
    """As one line of text, which a pipe, a channel and a pytest report can all carry."""
    return base64.b64encode(pickle.dumps(news)).decode()


def unpacked(text: str) -> Any:
    return pickle.loads(base64.b64decode(text))


def tell(channels: Iterable[Any], news: object) -> None:
    for channel in channels:
        # A worker that has finished has closed its end.
        with suppress(OSError):
            channel.send(news)
