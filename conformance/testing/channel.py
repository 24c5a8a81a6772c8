"""Pickled messages between two processes, by calls that no patch can reach."""

from pickle import dumps, loads
from typing import Any

from conformance.system.unpatched import posix

_HEADER = 8
_CHUNK = 2**18


class Channel:
    def __init__(self, reading: int, writing: int) -> None:
        self._reading, self._writing = reading, writing
        # Kept here, so that `receive` can go on after an interruption.
        self._received = bytearray()
        self.is_closed = False
        for descriptor in (reading, writing):
            posix.set_inheritable(descriptor, False)

    def fileno(self) -> int:
        return self._reading

    def send(self, message: object) -> None:
        packed = dumps(message)
        rest = memoryview(len(packed).to_bytes(_HEADER) + packed)
        while rest:
            rest = rest[posix.write(self._writing, rest) :]

    def receive(self) -> Any:
        """Raise an EOFError if the other end has closed."""
        self._fill(_HEADER)
        self._fill(_HEADER + int.from_bytes(self._received[:_HEADER]))
        packed, self._received = self._received, bytearray()
        return loads(memoryview(packed)[_HEADER:])

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            for descriptor in {self._reading, self._writing}:
                posix.close(descriptor)

    def _fill(self, size: int) -> None:
        while (missing := size - len(self._received)) > 0:
            if not (chunk := posix.read(self._reading, min(missing, _CHUNK))):
                raise EOFError
            self._received += chunk
