"""Encodes and sends the messages between the controller, xdist's workers and helper processes."""

import base64
import pickle
from collections.abc import Iterable
from contextlib import suppress
from typing import Any


def packed(message: object) -> str:
    """Encode an object as one line of text, for a pipe, an execnet channel or a pytest report."""
    return base64.b64encode(pickle.dumps(message)).decode()


def unpacked(text: str) -> Any:
    return pickle.loads(base64.b64decode(text))


def tell(channels: Iterable[Any], message: object) -> None:
    for channel in channels:
        # A worker that has finished has closed its end.
        with suppress(OSError):
            channel.send(message)
