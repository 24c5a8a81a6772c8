"""Holds the bytes that a port has written on one connection, until a check consumes them."""

import time

from conformance.model.events import Recorder
from conformance.model.violation import Stream
from conformance.spec.decoder import Decoder
from conformance.system.loop import Loop


class Receiver:
    """The reading side of a connection. A subclass reads a socket; otherwise call `feed`."""

    def __init__(self, name: str, decoder: Decoder, loop: Loop, recorder: Recorder) -> None:
        self.name = name
        self.decoder = decoder
        self.inbox = decoder.pending
        self.loop = loop
        self.recorder = recorder
        self.ended = False
        self._first_arrival = 0.0

    def feed(self, chunk: bytes) -> None:
        if not self.inbox:
            self._first_arrival = time.monotonic()
        self.decoder.feed(chunk)

    def receive(self) -> int:
        """Read what has arrived, without waiting, and return the number of bytes."""
        return 0

    def stream(self, expected: bytes = b"") -> Stream:
        """Return the bytes that no check has consumed, as evidence for a violation."""
        return Stream(self.name, expected, bytes(self.inbox), self._first_arrival)
