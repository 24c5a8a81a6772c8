"""A violation: what a failed check expected and what it saw, with no guess at the cause."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, NoReturn

from conformance.model.ending import CheckerReport
from conformance.model.events import Event, Request
from conformance.spec.arrays import Bits
from conformance.spec.rules import Rule

Kind = Literal["wrong", "error", "crash", "hang", "unsupported", "malformed"]


class Check(Enum):
    """What a failed check was testing for."""

    # The checks of the adapter itself:
    ALIVE = auto()
    REPLY = auto()
    ONE_REPLY = auto()
    REPLY_ENDS = auto()
    REPLY_FORM = auto()
    # The checks of a call's outcome:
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
    # The checks of the port's sockets, and of the bytes that it writes or reads:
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
    # The checks that the adapter's processes leak nothing:
    DESCRIPTORS = auto()
    THREADS = auto()
    MEMORY = auto()
    # A plain `assert` in a case:
    ASSERTION = auto()


@dataclass(frozen=True, eq=False)
class Arrays:
    """An expected array and the array that was seen, with evidence for a diagnosis."""

    expected: Bits
    seen: Bits
    # These are all ranks' inputs, if `seen` is the sum that the coordinator computed.
    addends: tuple[Bits, ...] = ()
    # If the sum on the wire was right, and `seen` is the caller's array after the call, this is
    # the same array before the call.
    own: Bits | None = None


@dataclass(frozen=True)
class Stream:
    """The message that a scripted peer expected next, and the bytes that it received instead."""

    peer: str
    expected: bytes
    received: bytes
    # This is when the first of the received bytes arrived.
    time: float = 0.0


@dataclass(frozen=True)
class OutputState:
    """What an adapter has printed since a request that it has not replied to."""

    # This is the start of standard output.
    first_bytes: bytes = b""
    # These are the start and the size of the last line, if that has no line break yet.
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
    # True if the check was in a step that the case relies on, and does not test.
    in_setup: bool = False
    # This is a generated case's smallest failing input.
    example: str | None = None
    events: tuple[Event, ...] = ()
    log: str = ""
    # The report is set if a checker ended the process.
    report: CheckerReport | None = None
    # In a scenario, these are the rule that the model blames and the line of the failed step.
    rule: Rule | None = None
    line: int = 0
    # For a user's scenario file, this is the file's path and the failed line's number.
    place: str | None = None
    # `draft` is the text of the scenario that was played. `scenario` is the text of one that
    # reproduced the violation in new processes.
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
