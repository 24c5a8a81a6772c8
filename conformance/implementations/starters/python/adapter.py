"""The adapter through which the tcpreduce conformance suite calls the transport.

It reads one request per line from standard input, and writes one reply per line to standard
output. Each public method of `Adapter` serves the request of the same name.
"""

from __future__ import annotations

import sys
import time
from array import array
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from conformance.implementations.starters.python.transport import (
    Aggregator,
    Transport,
    TransportError,
    loopback_pair,
)


class Adapter:
    _transport: Transport | None = None
    _timeout: float | None = None

    def __init__(self) -> None:
        self._buffer = array("f")

    def hello(self, _version: str) -> str:
        return "1 Python port"

    def timeout(self, milliseconds: str) -> None:
        self._timeout = int(milliseconds) / 1000

    def coordinator(self, address: str, world_size: str) -> None:
        self._transport = Transport.coordinator(address, int(world_size), self._timeout)

    def worker(self, address: str, rank: str, world_size: str) -> None:
        self._transport = Transport.worker(address, int(rank), int(world_size), self._timeout)

    def info(self) -> str:
        return f"{self._joined().rank} {self._joined().world_size}"

    def send(self, peer: str, word: str) -> None:
        values = parse(word)
        self._joined().send(int(peer), values)
        # Overwriting the array exposes a `send` that still uses it after returning.
        values[:] = array("f", [-1]) * len(values)

    def recv(self, peer: str) -> str:
        return spell(self._joined().recv(int(peer)))

    def allreduce(self, word: str) -> str:
        self._buffer = parse(word)
        self._joined().allreduce_sum(self._buffer)
        return spell(self._buffer)

    def aggregate(self, word: str) -> str:
        self._buffer = parse(word)
        Aggregator(self._joined()).allreduce_sum(self._buffer)
        return spell(self._buffer)

    def pair(self, first_word: str, second_word: str) -> str:
        first, second = parse(first_word), parse(second_word)
        coordinator, worker = loopback_pair(self._timeout)
        # Each end waits for the other, so the worker runs in a thread.
        with closing(coordinator), closing(worker), ThreadPoolExecutor() as pool:
            working = pool.submit(worker.allreduce_sum, second)
            coordinator.allreduce_sum(first)
            working.result()
        return f"{spell(first)} {spell(second)}"

    def buffer(self) -> str:
        return spell(self._buffer)

    def close(self) -> None:
        if self._transport:
            self._transport.close()
        self._transport = None

    def bench(self, count: str, rounds: str) -> str:
        transport = self._joined()
        values = array("f", [0]) * int(count)
        transport.allreduce_sum(values)
        start = time.perf_counter_ns()
        for _ in range(int(rounds)):
            transport.allreduce_sum(values)
        nanoseconds = time.perf_counter_ns() - start
        values = array("f", (index % 251 + transport.rank for index in range(len(values))))
        transport.allreduce_sum(values)
        return f"{nanoseconds} {int(sum(values))}"

    def _joined(self) -> Transport:
        if self._transport is None:
            raise TransportError("there is no transport: join first")
        return self._transport


def parse(word: str) -> array[float]:
    """Decode an array from big-endian hex digits, or from "-" if it is empty."""
    # Copy the bytes, because converting to a Python float would alter a signalling NaN.
    values = array("f", bytes.fromhex(word.removeprefix("-")))
    if sys.byteorder == "little":
        values.byteswap()
    return values


def spell(values: Iterable[float]) -> str:
    """Encode an array in the format that `parse` reads."""
    return big_endian(values).hex() or "-"


def big_endian(values: Any) -> bytes:
    """Return the big-endian float32 bytes of an `array`, a numpy array of any layout or a list."""
    try:
        view = memoryview(values)
    except TypeError:
        view = None
    if view is None or not view.format.endswith("f"):
        view = memoryview(array("f", values))
    copy = array("f", view.tobytes())
    byte_order = {"<": "little", ">": "big"}.get(view.format[0], sys.byteorder)
    if byte_order == "little":
        copy.byteswap()
    return copy.tobytes()


def serve(adapter: Adapter, request: str, *words: str) -> str:
    if request.startswith("_") or not hasattr(adapter, request):
        return "@unsupported"
    try:
        results = getattr(adapter, request)(*words)
    except TransportError as error:
        return f"@error {error}"
    return f"@ok {results}" if results else "@ok"


def main() -> None:
    adapter = Adapter()
    for line in sys.stdin:
        print(serve(adapter, *line.rstrip("\n").split(" ")), flush=True)


if __name__ == "__main__":
    main()
