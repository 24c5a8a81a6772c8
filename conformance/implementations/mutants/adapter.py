"""The adapter of a mutant: `python -m conformance.implementations.mutants.adapter NAME [DELAY]`.

With DELAY, the mutant sleeps for that many seconds before each join, call and close.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from conformance.implementations.mutants.plain import Plain, PortError
from conformance.implementations.mutants.registry import all_mutants
from conformance.implementations.serving import Floats, ServedTransport, Server

# Loading the mutants at import lets the fork server do it once for all its children.
_MUTANTS = all_mutants()


class MutantLibrary:
    error: type[Exception] = PortError

    def __init__(self, name: str, delay: str = "") -> None:
        self.name = name
        port = _MUTANTS[name].port
        self._port = _slowed(port, float(delay)) if delay else port

    def coordinator(self, address: str, size: int, timeout: float | None) -> ServedTransport:
        transport = self._port(timeout)
        transport.coordinate(address, size)
        return transport

    def worker(self, address: str, rank: int, size: int, timeout: float | None) -> ServedTransport:
        transport = self._port(timeout)
        transport.work(address, rank, size)
        return transport

    def pair(self) -> tuple[ServedTransport, ServedTransport]:
        coordinator, worker = self._port(), self._port()
        coordinator.pair_with(worker)
        return coordinator, worker

    def aggregate(self, transport: ServedTransport, data: Floats) -> None:
        assert isinstance(transport, Plain)
        transport.aggregate(data)


def _slowed(port: type[Plain], seconds: float) -> type[Plain]:
    """Return a subclass of `port` that sleeps in each join, call and close."""

    @contextmanager
    def call(self: Plain) -> Iterator[None]:
        time.sleep(seconds)
        with port.call(self):
            yield

    def close(self: Plain) -> None:
        time.sleep(seconds)
        port.close(self)

    return type(port.__name__, (port,), {"call": call, "close": close})


def main(arguments: list[str]) -> None:
    Server(MutantLibrary(*arguments)).serve()


if __name__ == "__main__":
    main(sys.argv[1:])
