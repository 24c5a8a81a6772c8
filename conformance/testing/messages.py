"""What the caller, the keeper and the ranks tell each other."""

import enum
from dataclasses import dataclass, field
from pickle import dumps, loads
from typing import Any

from conformance.system.unpatched import posix

# For each file, its arcs or its lines.
Covered = dict[str, list[Any]]

_HEADER = 8
_CHUNK = 2**18


@dataclass(frozen=True)
class Order:
    """Has the keeper run `module.main` in this many processes."""

    module: str
    size: int
    # Only the processes unpickle it.
    job: bytes
    timeout: float
    # When to stop at the latest, by `time.monotonic`.
    last_moment: float
    # Whether somebody may be watching the output as it comes.
    is_live: bool
    preloaded: tuple[str, ...]
    hash_seed: str


@dataclass(frozen=True)
class RankAssignment:
    """What the keeper adds for one process."""

    number: int
    size: int
    address: str
    variables: dict[str, str]
    # A folder for rewritten code, which later ranks find there.
    cache: str


class Interruption:
    """The caller was interrupted."""


class Ready:
    """A rank has joined and imported what it needs, and is about to call the function."""


@dataclass(frozen=True)
class DiffRequest:
    """A rank's failed assert asks for its diff, which needs pytest's plugins and options."""

    rank: int
    operator: str
    operands: bytes


@dataclass(frozen=True)
class Explanation:
    rank: int
    diff: str | None


class RankEnding(enum.Enum):
    RETURNED = enum.auto()
    FAILED = enum.auto()
    LOST_PEER = enum.auto()
    SKIPPED = enum.auto()
    XFAILED = enum.auto()
    # By Hypothesis's `assume`.
    REJECTED = enum.auto()
    # The keeper finds the last two.
    DIED = enum.auto()
    STILL_RUNNING = enum.auto()


@dataclass(frozen=True)
class ShownWarning:
    text: str
    category: bytes
    file: str
    line: int


@dataclass
class Outcome:
    ending: RankEnding
    # By `time.monotonic`, which all the processes of a host share.
    time: float
    # One line that follows "rank N", or the reason for a skip.
    summary: str = ""
    traceback: str = ""
    short_traceback: str = ""
    # The pickled value or exception.
    payload: bytes | None = None
    is_in_transport: bool = False


@dataclass
class Records:
    """What a rank has gathered. It sends them when its function ends, and again as it exits."""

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
    # The seconds that the ranks were given.
    allowed: float
    # The lines that have not been echoed yet.
    output: str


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
