"""The bytes that an adapter has written on one connection, and that no check has taken yet."""

import time

from conformance.model.events import Recorder
from conformance.model.violation import Stream
from conformance.spec.decoder import Decoder
from conformance.system.loop import Loop


class Receiver:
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
        """Take in what has arrived, without waiting, and return its size."""
        return 0

    def stream(self, expected: bytes = b"") -> Stream:
        """What has arrived and has not been taken, as evidence."""
        return Stream(self.name, expected, bytes(self.inbox), self._first_arrival)
