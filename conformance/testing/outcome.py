"""What the caller, the keeper and the ranks tell each other."""

import enum
from dataclasses import dataclass, field
from typing import Any

# For each file, its arcs or its lines.
Covered = dict[str, list[Any]]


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
class Finished:
    ranks: list[RankReport]
    # The seconds that the ranks were given.
    allowed: float
    # The lines that have not been echoed yet.
    output: str
