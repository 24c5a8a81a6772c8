"""The messages between the caller, the keeper and the ranks, and the channel that carries them.

The caller sends an `Order`, and the keeper answers with a `WorldReport`. In between, each rank
sends the keeper `Ready`, its `Outcome` and its `Records`. The keeper passes on a `DiffRequest` and
its answer, and may send the caller lines of output as plain strings.
"""

import enum
from dataclasses import dataclass, field
from pickle import dumps, loads
from typing import Any

from conformance.system.unpatched import posix

# The arcs or the lines that have run, by file.
Covered = dict[str, list[Any]]

_LENGTH_BYTES = 8
_MOST_BYTES_PER_READ = 2**18


@dataclass(frozen=True)
class Order:
    """Tells the keeper to run `module.main` in `size` new processes."""

    module: str
    size: int
    # The keeper passes this pickle on, and never loads it.
    job: bytes
    timeout: float
    # The `time.monotonic` at which the ranks are stopped, even if the timeout has not passed.
    last_moment: float
    # True if the keeper should send the ranks' output as it comes.
    is_live: bool
    preloaded: tuple[str, ...]
    hash_seed: str


@dataclass(frozen=True)
class RankAssignment:
    """What the keeper tells one process in addition to the job."""

    number: int
    size: int
    address: str
    # The process adds these variables to the caller's environment.
    variables: dict[str, str]
    # The folder in which ranks share code whose asserts have been rewritten.
    cache: str


class Interruption:
    """Tells the keeper that the caller was interrupted, and that the ranks must be stopped."""


class Ready:
    """A rank has joined and imported what it needs, and is about to call the function."""


@dataclass(frozen=True)
class DiffRequest:
    """Asks the caller for a failed assert's diff, which needs pytest's plugins and options."""

    rank: int
    operator: str
    operands: bytes


@dataclass(frozen=True)
class Explanation:
    """The caller's answer to a `DiffRequest`."""

    rank: int
    diff: str | None


class RankEnding(enum.Enum):
    RETURNED = enum.auto()
    FAILED = enum.auto()
    LOST_PEER = enum.auto()
    SKIPPED = enum.auto()
    XFAILED = enum.auto()
    # Hypothesis's `assume` rejected the example.
    REJECTED = enum.auto()
    # A rank cannot report these two endings, so the keeper sets them.
    DIED = enum.auto()
    STILL_RUNNING = enum.auto()


@dataclass(frozen=True)
class ShownWarning:
    """A warning that passed the filters in a rank. Its category is pickled."""

    text: str
    category: bytes
    file: str
    line: int


@dataclass
class Outcome:
    """How and when one rank ended."""

    ending: RankEnding
    # This is `time.monotonic`, which is the same clock in all the processes of a host.
    time: float
    # The text that follows "rank N" in the report, or the reason for a skip or an xfail.
    summary: str = ""
    traceback: str = ""
    short_traceback: str = ""
    # The pickled value or exception.
    payload: bytes | None = None
    # True if the rank was inside a call of the transport when it died or was stopped.
    is_in_transport: bool = False


@dataclass
class Records:
    """What a rank has collected for the caller.

    A rank sends its records as it exits. If its function does not return, it also sends them at
    once.
    """

    warnings: list[ShownWarning] = field(default_factory=list)
    covered: Covered = field(default_factory=dict)
    mock_calls: list[tuple[int, str, bytes]] = field(default_factory=list)


@dataclass(frozen=True)
class RankReport:
    number: int
    outcome: Outcome
    records: Records
    output: str


@dataclass(frozen=True)
class WorldReport:
    ranks: list[RankReport]
    # The number of seconds that the ranks were allowed.
    allowed: float
    # The lines of output that the keeper has not sent yet.
    output: str


class Channel:
    """Sends and receives pickled messages, using only functions that a test cannot patch."""

    def __init__(self, reading: int, writing: int) -> None:
        self._reading, self._writing = reading, writing
        # A partial message is kept here, so that `receive` can continue after an interruption.
        self._received = bytearray()
        self.is_closed = False
        for descriptor in (reading, writing):
            posix.set_inheritable(descriptor, False)

    def fileno(self) -> int:
        return self._reading

    def send(self, message: object) -> None:
        packed = dumps(message)
        rest = memoryview(len(packed).to_bytes(_LENGTH_BYTES) + packed)
        while rest:
            rest = rest[posix.write(self._writing, rest) :]

    def receive(self) -> Any:
        """Wait for the next message. Raise an EOFError if the other end has closed."""
        self._fill(_LENGTH_BYTES)
        self._fill(_LENGTH_BYTES + int.from_bytes(self._received[:_LENGTH_BYTES]))
        packed, self._received = self._received, bytearray()
        return loads(memoryview(packed)[_LENGTH_BYTES:])

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            for descriptor in {self._reading, self._writing}:
                posix.close(descriptor)

    def _fill(self, size: int) -> None:
        while (missing := size - len(self._received)) > 0:
            if not (chunk := posix.read(self._reading, min(missing, _MOST_BYTES_PER_READ))):
                raise EOFError
            self._received += chunk
