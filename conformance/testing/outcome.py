"""What a rank and its parent tell each other."""

import enum
from dataclasses import dataclass, field

from conformance.testing.measuring import CoverageSettings, Covered
from conformance.testing.preferences import Preferences
from conformance.testing.surroundings import Surroundings


@dataclass(frozen=True)
class Job:
    call: bytes
    world_size: int
    address: str
    surroundings: Surroundings
    preferences: Preferences
    coverage: CoverageSettings | None


class Ready:
    """A rank has joined and imported what it needs, and is about to call the function."""


@dataclass(frozen=True)
class Comparison:
    """A rank's failed assert asks for its diff, which needs pytest's plugins and options."""

    operator: str
    operands: bytes


class Ending(enum.Enum):
    RETURNED = enum.auto()
    FAILED = enum.auto()
    LOST_PEER = enum.auto()
    SKIPPED = enum.auto()
    XFAILED = enum.auto()
    # By Hypothesis's `assume`.
    REJECTED = enum.auto()
    # The parent finds the last two.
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
    ending: Ending
    # By `time.monotonic`, which all the processes of a host share.
    time: float
    # One line that follows "rank N", or the reason for a skip.
    summary: str = ""
    traceback: str = ""
    short_traceback: str = ""
    # The pickled value or exception.
    payload: bytes | None = None
    is_in_transport: bool = False
    warnings: list[ShownWarning] = field(default_factory=list)
    covered: Covered = field(default_factory=dict)
