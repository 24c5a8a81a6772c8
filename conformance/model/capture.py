"""The worlds and rounds found in a packet capture. Times are seconds from its first packet."""

from dataclasses import dataclass, field
from typing import Literal

RoundKind = Literal["all-reduce", "barrier", "broadcast", "mismatch", "unfinished"]


@dataclass(frozen=True, slots=True)
class Transfer:
    """A frame's element count, and the times of its first byte and of its last captured byte."""

    length: int
    start: float
    end: float


@dataclass(frozen=True, slots=True)
class Round:
    """One exchange in a world: the nth frame from each worker, and the nth frame to each."""

    number: int
    kind: RoundKind
    length: int
    start: float
    end: float
    # The others waited for the rank `slowest`, for `wait` seconds.
    slowest: int
    wait: float
    # The frames from and to the workers are keyed by the worker's rank.
    sent: dict[int, Transfer]
    answers: dict[int, Transfer]


@dataclass
class Member:
    """One rank of a captured world."""

    rank: int
    address: str
    joined: float | None = None
    # This is when the rank closed or reset its connection.
    left: float | None = None
    rounds_slowest: int = 0
    wait_caused: float = 0.0


@dataclass
class CapturedWorld:
    """The ranks that joined one coordinator, and their rounds."""

    port: int
    # The coordinator comes first.
    members: list[Member]
    round_count: int = 0
    # A long capture lists only its first and last rounds.
    rounds: list[Round] = field(default_factory=list)
    # These say when the first fault happened, and which ranks it implicates.
    trouble_time: float | None = None
    trouble_ranks: list[int] = field(default_factory=list)


@dataclass
class Capture:
    packets: int
    worlds: list[CapturedWorld]
