"""The events of a case, from which transcripts, pictures and diagnoses are made.

Each event belongs to a lane: the adapter or scripted peer that it concerns, such as "rank 0" or
"scripted 1".
"""

from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from signal import Signals
from time import monotonic
from typing import Literal

from conformance.spec.arrays import SHOWN, Bits, from_word, show

# An event keeps only the start of a long array, so that a case's memory stays small.
KEPT_ELEMENTS = 2**15
KEPT_BYTES = 4 + 4 * KEPT_ELEMENTS
KEPT_REPLY_BYTES = 160
_KEPT_EVENTS = 50_000


@dataclass(frozen=True, eq=False)
class Excerpt:
    """The first elements of an array, and the length of the whole array."""

    start: Bits
    length: int

    @classmethod
    def of(cls, values: Bits) -> "Excerpt":
        is_long = len(values) > KEPT_ELEMENTS
        return cls(values[:KEPT_ELEMENTS].copy() if is_long else values, len(values))

    def __str__(self) -> str:
        return show(self.start, self.length)


@dataclass(frozen=True, eq=False)
class Event:
    lane: str
    time: float = field(default_factory=monotonic, kw_only=True)


@dataclass(frozen=True, eq=False)
class Request(Event):
    verb: str
    arguments: tuple[int | str | Excerpt, ...]


@dataclass(frozen=True, eq=False)
class Reply(Event):
    verb: str
    status: str
    # `data` is the start of the text after the status, and `size` is that text's full size.
    data: bytes
    size: int

    def __str__(self) -> str:
        if self.status == "ok" and self.verb in ("recv", "allreduce", "aggregate", "buffer"):
            with suppress(ValueError):
                return f"@ok {show(from_word(self.data[: 8 * SHOWN]), self.size // 8)}"
        text = self.data.decode(errors="backslashreplace")
        if self.size > len(self.data):
            text += "..."
        return f"@{self.status} {text}".rstrip()


@dataclass(frozen=True, eq=False)
class Exited(Event):
    # The status is None if the adapter only closed its standard output.
    status: int | None

    @property
    def signal(self) -> Signals | None:
        """The signal that killed the process. A wrapping shell reports it as 128 + its number."""
        status = self.status or 0
        with suppress(ValueError):
            return Signals(-status if status < 0 else status - 128)
        return None

    def __str__(self) -> str:
        if self.status is None:
            return "closed its standard output"
        if self.signal:
            return f"was killed by {self.signal.name}"
        return f"exited with status {self.status}"


@dataclass(frozen=True, eq=False)
class Started(Event):
    """A program with no adapter was started, and was given its rank and world size."""

    world_size: int

    def __str__(self) -> str:
        return f"is started in a world of {self.world_size}"


class Reused(Event):
    """The adapter's process is not new: it has served before, and has closed that transport."""


@dataclass(frozen=True, eq=False)
class Connected(Event):
    port: int


@dataclass(frozen=True, eq=False)
class Bytes(Event):
    """`size` bytes moved on a connection. `data` holds their start."""

    data: bytes
    size: int
    # A transcript shows this label beside the bytes. None means that they are one whole frame.
    meaning: str | None


class BytesWritten(Bytes):
    pass


class BytesRead(Bytes):
    pass


@dataclass(frozen=True, eq=False)
class WrongByte(Event):
    """A scripted peer read a wrong byte at `offset` in a message.

    `data` holds the bytes around the wrong one, from offset `start` on.
    """

    data: bytes
    start: int
    offset: int
    remark: str


@dataclass(frozen=True, eq=False)
class WrongElement(Event):
    """The array in this lane's last reply has a wrong element."""

    remark: str


@dataclass(frozen=True, eq=False)
class Stalled(Event):
    """A scripted peer stopped reading or, if not `is_stalled`, resumed reading."""

    is_stalled: bool


@dataclass(frozen=True, eq=False)
class Ended(Event):
    how: Literal["half-close", "close", "reset", "by the other side"]


class Place(Enum):
    """The points of the protocol at which the suite can keep a port waiting."""

    IDLE = "between calls"
    UNREAD = "with frames unread"
    IN_USE = "in steady use"
    NO_LISTENER = "with nobody listening"
    NO_WORKER = "for a worker"
    BEFORE_RANK = "before a rank"
    IN_RANK = "inside a rank"
    BEFORE_FRAME = "before a frame"
    IN_COUNT = "inside the count"
    IN_VALUES = "inside the values"
    READER = "behind a stalled reader"
    CLOSE = "in `close`, behind a stalled reader"


@dataclass(frozen=True, eq=False)
class Held(Event):
    """The suite has kept an adapter waiting, or in use, for a long time."""

    seconds: float
    place: Place

    def __str__(self) -> str:
        return f"is held for {self.seconds:g} s {self.place.value}"


class Settled(Event):
    """A scripted peer waited until the port had acted on the bytes written so far."""

    def __str__(self) -> str:
        return "waits until the port has acted on that"


class Interrupted(Event):
    """The adapter got SIGSTOP and then SIGCONT."""

    def __str__(self) -> str:
        return "is stopped and continued"


@dataclass(frozen=True, eq=False)
class Elided(Event):
    """A summary that replaces the events of many successful calls."""

    calls: int
    size: int

    def __str__(self) -> str:
        return f"makes {self.calls:,} calls, which move {self.size:,} bytes"


class Recorder:
    """Collects the latest events of a case."""

    def __init__(self) -> None:
        self.events: deque[Event] = deque(maxlen=_KEPT_EVENTS)
        self.add = self.events.append
        self._names: Counter[str] = Counter()

    def new_lane(self, name: str) -> str:
        """Return a unique lane name: `name`, with a number added if the case has used it."""
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name} #{self._names[name]}"

    def elide(self, lane: str, kept: int) -> None:
        """Replace all but the first `kept` events with one `Elided`, to save memory."""
        calls = size = 0
        while len(self.events) > kept:
            match self.events.pop():
                case Request():
                    calls += 1
                case Bytes(size=moved):
                    size += moved
                case Elided(calls=earlier, size=moved):
                    calls, size = calls + earlier, size + moved
        self.add(Elided(lane, calls, size))

    def clear(self) -> None:
        self.events.clear()
        self._names.clear()
