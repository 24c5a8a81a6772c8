"""What a check expected and what it saw. A violation holds facts, and no guess at their cause."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, NoReturn

from conformance.model.ending import CheckerReport
from conformance.model.events import Event, Request
from conformance.spec.arrays import Bits
from conformance.spec.rules import Rule

Kind = Literal["wrong", "error", "crash", "hang", "unsupported", "malformed"]


class Check(Enum):
    """What was due."""

    # From an adapter.
    ALIVE = auto()
    REPLY = auto()
    ONE_REPLY = auto()
    REPLY_ENDS = auto()
    REPLY_FORM = auto()
    # From a call.
    SUCCESS = auto()
    ERROR = auto()
    WAITING = auto()
    VALUES = auto()
    UNCHANGED_BUFFER = auto()
    OWN_RANK = auto()
    WORLD_SIZE = auto()
    WORDING = auto()
    RANK_IN_MESSAGE = auto()
    PATIENCE = auto()
    DEADLINE = auto()
    # On the network.
    LISTENER = auto()
    ONE_ADDRESS = auto()
    CONNECTION = auto()
    NO_CONNECTION = auto()
    ANNOUNCEMENT = auto()
    FRAME = auto()
    NO_FRAME = auto()
    SILENCE = auto()
    READING = auto()
    END = auto()
    RELEASE = auto()
    # From an adapter's processes.
    DESCRIPTORS = auto()
    THREADS = auto()
    MEMORY = auto()
    # A case's own `assert`.
    ASSERTION = auto()


@dataclass(frozen=True, eq=False)
class Arrays:
    expected: Bits
    seen: Bits
    # Each rank's input, if `seen` is the sum as the coordinator worked it out.
    addends: tuple[Bits, ...] = ()
    # The caller's array before the call, if `seen` is that array after a right sum was sent.
    own: Bits | None = None


@dataclass(frozen=True)
class Stream:
    """The message that a scripted peer expected next, and all that it has instead."""

    peer: str
    expected: bytes
    received: bytes
    # When the first of those bytes arrived.
    time: float = 0.0


@dataclass(frozen=True)
class OutputState:
    """What an adapter has printed since a request that it has not replied to."""

    # The start of standard output.
    first_bytes: bytes = b""
    # Its last line, if that has no line break yet: the start, and the size.
    open_line: bytes = b""
    open_line_bytes: int = 0
    log_bytes: int = 0
    seconds: float = 0.0
    has_reply_inside_line: bool = False
    has_reply_on_stderr: bool = False


@dataclass(frozen=True, eq=False)
class Violation:
    check: Check
    kind: Kind
    expected: str
    seen: str
    call: Request | None = None
    arrays: Arrays | None = None
    stream: Stream | None = None
    output: OutputState | None = None
    # Whether the check was in a step that the case relies on, and does not test.
    in_setup: bool = False
    # The smallest failing input of a generated case.
    example: str | None = None
    events: tuple[Event, ...] = ()
    log: str = ""
    # If a checker ended the process, its report.
    report: CheckerReport | None = None
    # In a scenario: the rule that the model holds it against, and the line of the step.
    rule: Rule | None = None
    line: int = 0
    # In a user's file: its path, with that line.
    place: str | None = None
    # The text of the scenario that was played, and of one that has shown it in new processes.
    draft: str | None = None
    scenario: str | None = None

    def __str__(self) -> str:
        return f"expected {self.expected}, but {self.seen}"


class ViolationError(Exception):
    """Carries a violation out of a case."""

    def __init__(self, violation: Violation) -> None:
        super().__init__(violation)
        self.violation = violation


class CannotRunHere(Exception):  # noqa: N818 - a skip, not an error
    """This host lacks something that the case needs."""


def fail(
    check: Check,
    kind: Kind,
    expected: str,
    seen: str,
    *,
    call: Request | None = None,
    arrays: Arrays | None = None,
    stream: Stream | None = None,
) -> NoReturn:
    raise ViolationError(Violation(check, kind, expected, seen, call, arrays, stream))
