"""Serves the adapter protocol for the reference, the mutants and users' Python classes.

A *word* is one space-separated field of a request or a reply. See docs/adapters.md.
"""

import mmap
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, Protocol

import numpy as np
from numpy.typing import NDArray

from conformance.spec.arrays import Word, bits, floats, from_word, to_word, words_of
from conformance.spec.rules import MAX_ELEMENTS
from conformance.system.heap import keep_freed_memory

Floats = NDArray[np.float32]

# The longest request is `pair`, which has two arrays of eight hex digits per element.
_LONGEST_LINE = 2 * 8 * MAX_ELEMENTS + 1024


class UnsupportedError(Exception):
    """The implementation lacks what a request needs."""


class ServedTransport(Protocol):
    @property
    def rank(self) -> int: ...
    @property
    def world_size(self) -> int | None: ...
    def send(self, peer: int, data: Floats, /) -> None: ...
    def recv(self, peer: int, /) -> Floats: ...
    def allreduce_sum(self, data: Floats, /) -> None: ...
    def close(self) -> None: ...


class Library(Protocol):
    """Makes the transports of one implementation.

    An exception of type `error` becomes an error reply. A timeout is in seconds, and None means
    the implementation's default.
    """

    name: str
    error: type[Exception]

    def coordinator(self, address: str, size: int, timeout: float | None) -> ServedTransport: ...
    def worker(
        self, address: str, rank: int, size: int, timeout: float | None
    ) -> ServedTransport: ...
    def pair(self) -> tuple[ServedTransport, ServedTransport]: ...
    def aggregate(self, transport: ServedTransport, data: Floats) -> None: ...


class Server:
    """Answers requests. `on_NAME` serves the request NAME, and returns the words after `@ok`."""

    transport: ServedTransport

    def __init__(self, library: Library) -> None:
        self.library = library
        self.timeout: float | None = None
        self.buffer = floats(bits([]))

    def serve(self, input_fd: int = 0, output_fd: int = 1) -> None:
        keep_freed_memory()
        # Use descriptors, because `sys.stdin` in a forked child is not its standard input.
        with open(output_fd, "wb", closefd=False) as replies:
            for words in _requests(input_fd):
                self._answer(*words, replies=replies)

    def _answer(self, verb: Word, *arguments: Word, replies: BinaryIO) -> None:
        handler: Callable[..., list[Word] | None] | None
        handler = getattr(self, f"on_{str(verb, 'ascii')}", None)
        try:
            words = [b"@ok", *(handler(*arguments) or [])] if handler else [b"@unsupported"]
        except UnsupportedError:
            words = [b"@unsupported"]
        except self.library.error as error:
            message = self.message_of(error).replace("\n", " ")
            words = [b"@error", message.encode(errors="backslashreplace")]
        replies.write(words[0])
        replies.writelines(piece for word in words[1:] for piece in (b" ", word))
        replies.write(b"\n")
        replies.flush()

    def message_of(self, error: Exception) -> str:
        return str(error)

    def on_hello(self, version: Word) -> list[Word]:
        return [b"1", os.fsencode(self.library.name)]

    def on_timeout(self, milliseconds: Word) -> None:
        self.timeout = int(milliseconds) / 1000

    def on_coordinator(self, address: Word, size: Word) -> None:
        self.transport = self.library.coordinator(str(address, "ascii"), int(size), self.timeout)

    def on_worker(self, address: Word, rank: Word, size: Word) -> None:
        self.transport = self.library.worker(
            str(address, "ascii"), int(rank), int(size), self.timeout
        )

    def on_info(self) -> list[Word]:
        size = self.transport.world_size
        return [b"%d" % self.transport.rank, b"?" if size is None else b"%d" % size]

    def on_send(self, peer: Word, word: Word) -> None:
        values = _parse(word)
        self.transport.send(int(peer), values)
        # Overwriting the array exposes a `send` that still uses it after returning.
        values.fill(-1)

    def on_recv(self, peer: Word) -> list[Word]:
        return [_format(self.transport.recv(int(peer)))]

    def on_allreduce(self, word: Word) -> list[Word]:
        self.buffer = _parse(word)
        self.transport.allreduce_sum(self.buffer)
        return self.on_buffer()

    def on_aggregate(self, word: Word) -> list[Word]:
        self.buffer = _parse(word)
        self.library.aggregate(self.transport, self.buffer)
        return self.on_buffer()

    def on_buffer(self) -> list[Word]:
        return [_format(self.buffer)]

    def on_close(self) -> None:
        if hasattr(self, "transport"):
            self.transport.close()
            del self.transport

    def on_pair(self, first_word: Word, second_word: Word) -> list[Word]:
        first, second = _parse(first_word), _parse(second_word)
        coordinator, worker = self.library.pair()
        try:
            with ThreadPoolExecutor(1) as pool:
                working = pool.submit(worker.allreduce_sum, second)
                coordinator.allreduce_sum(first)
                working.result()
        finally:
            coordinator.close()
            worker.close()
        return [_format(first), _format(second)]

    def timed_allreduce(self) -> Callable[[Floats], None]:
        """Return the function that `bench` times. A benchmark's subclass can choose another."""
        return self.transport.allreduce_sum

    def on_bench(self, count: Word, rounds: Word) -> list[Word]:
        data = np.full(int(count), 0, dtype=np.float32)
        allreduce = self.timed_allreduce()
        allreduce(data)
        start = time.perf_counter_ns()
        for _ in range(int(rounds)):
            allreduce(data)
        nanoseconds = time.perf_counter_ns() - start
        data[:] = np.resize(np.arange(251, dtype=np.float32), len(data))
        data += self.transport.rank
        allreduce(data)
        return [b"%d" % nanoseconds, b"%d" % int(data.sum(dtype=np.float64))]


def _requests(descriptor: int) -> Iterator[list[memoryview]]:
    """Yield the words of each request, as views of a buffer that the next request overwrites."""
    # An anonymous mapping uses memory only where it is written, and never has to grow by copying.
    line, end = mmap.mmap(-1, _LONGEST_LINE, mmap.MAP_PRIVATE), 0
    while size := os.readv(descriptor, [memoryview(line)[end:]]):
        start, end = end, end + size
        while (line_end := line.find(b"\n", start, end)) >= 0:
            yield words_of(line, line_end)
            start, end = 0, end - line_end - 1
            line.move(0, line_end + 1, end)


def _parse(word: Word) -> Floats:
    return floats(from_word(word))


def _format(values: Floats) -> Word:
    return to_word(bits(values))
