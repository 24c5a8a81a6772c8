"""What the model keeps track of: arrays, the messages that carry them, streams and calls."""

from collections import deque
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from conformance.scenario.steps import Fault, Values, frame_bytes
from conformance.spec.arrays import LARGEST, SIGN, Bits, patterns, quick_noise
from conformance.spec.oracle import frame, rank_order_sum, u32
from conformance.spec.special_values import HALF_ULP, ONE, SPECIAL_BITS

# Saved scenarios depend on these values, and on their order.
_EDGES = patterns(
    [
        *(word for words in SPECIAL_BITS.values() for word in words),
        *[0, SIGN, SIGN, 1, ONE, HALF_ULP, LARGEST] * 6,
    ]
)


class Array:
    """Its bits are worked out only when a scenario is played."""

    def __init__(self, values: Values, serial: int) -> None:
        self.length = values.length
        self._values = values
        self._seed = serial if values.seed is None else 2**32 + values.seed

    @cached_property
    def bits(self) -> Bits:
        if self._values.literal:
            return patterns(self._values.literal)
        bits = quick_noise(self.length, self._seed)
        match self._values.pattern:
            case "exact":
                return bits & np.uint32(0xFFFFF000)
            case "zeros":
                return np.zeros_like(bits)
            case "edges":
                return _EDGES[bits % len(_EDGES)]
        return bits


class Sum:
    """The result of a coordinator's round."""

    def __init__(self, own: Array, shares: list["ModelMessage"]) -> None:
        self.length = own.length
        self._own, self._shares = own, shares

    @property
    def exists(self) -> bool:
        return all(share.is_whole and share.length == self.length for share in self._shares)

    @property
    def addends(self) -> list[Bits]:
        return [self._own.bits, *(share.bits for share in self._shares)]

    @cached_property
    def bits(self) -> Bits:
        return rank_order_sum(self.addends)


@dataclass(eq=False, slots=True)
class ModelMessage:
    """A frame or an announcement. It exists once a call waits for it or a step writes it."""

    stream: "ModelStream"
    content: Array | Sum | int | None = None
    # Where it starts in its stream, and its bytes. The size is 0 until it has content.
    start: int = 0
    size: int = 0
    # How many of those have been written.
    written: int = 0
    reader: "PendingCall | None" = None
    # True once its reader has got it, so that it takes no room in any buffer.
    is_taken: bool = False
    # True if a round wrote it, and so any NaN in it may stand for any other.
    is_of_round: bool = False
    faults: tuple[Fault, ...] = ()

    @property
    def is_whole(self) -> bool:
        return 0 < self.size == self.written

    @property
    def length(self) -> int:
        return self.size // 4 - 1

    @property
    def bits(self) -> Bits:
        assert isinstance(self.content, Array | Sum)
        return self.content.bits

    @property
    def data(self) -> bytes:
        return u32(self.content) if isinstance(self.content, int) else frame(self.bits)


@dataclass(eq=False)
class ModelStream:
    """One direction of a connection."""

    sender: int
    receiver: int
    # The bytes of all messages that have content.
    size: int = 0
    # The bytes that have been written and not taken.
    backlog: int = 0
    # Messages with content and no reader, and messages with a reader and no content.
    unclaimed: deque[ModelMessage] = field(default_factory=deque)
    awaited: deque[ModelMessage] = field(default_factory=deque)
    # The message that a scripted sender has written in part.
    unfinished: ModelMessage | None = None
    # How the sender has ended it.
    ending: str = ""
    # True if a reset may have destroyed the frames that wait in it.
    is_lossy: bool = False
    # How a scripted receiver reads.
    reading: str = "reads again"
    # The first call that has had to fail because of it.
    failed_call: "PendingCall | None" = None
    # For the next message.
    faults: list[Fault] = field(default_factory=list)

    def claim(self, reader: "PendingCall") -> ModelMessage:
        """The next message that no earlier call will read."""
        if self.unclaimed:
            message = self.unclaimed.popleft()
        else:
            self.awaited.append(message := ModelMessage(self))
        message.reader = reader
        return message

    def append(self, content: Array | Sum | int) -> ModelMessage:
        if self.awaited:
            message = self.awaited.popleft()
        else:
            self.unclaimed.append(message := ModelMessage(self))
        is_rank = isinstance(content, int)
        message.content, message.start = content, self.size
        message.size = 4 if isinstance(content, int) else frame_bytes(content.length)
        self.size += message.size
        if self.faults:
            message.faults = tuple(fault for fault in self.faults if fault.is_in_rank == is_rank)
            self.faults = [fault for fault in self.faults if fault.is_in_rank != is_rank]
        return message

    def write(self, message: ModelMessage, up_to: int) -> None:
        self.backlog += up_to - message.written
        message.written = up_to

    def take(self, message: ModelMessage) -> None:
        if not message.is_taken:
            self.backlog -= message.written
            message.is_taken = True

    def drain(self) -> None:
        """A scripted receiver takes all that has been written."""
        while self.unclaimed and self.unclaimed[0].written:
            self.take(self.unclaimed.popleft())


@dataclass(eq=False, slots=True)
class PendingCall:
    """A request to a real rank, or a sleep between two of them."""

    rank: int
    verb: str
    line: int
    index: int = 0
    own: Array | None = None
    seconds: float = 0.0
    reads: list[ModelMessage] = field(default_factory=list)
    writes: list[ModelMessage] = field(default_factory=list)
    # What a success returns, for a coordinator's round.
    total: Sum | None = None
    has_bad_index: bool = False
    # True if the rank had had to fail a round when this call was made.
    follows_failed_round: bool = False
    # True once every correct port can end it without a further step of the script.
    is_due: bool = False

    @property
    def is_join(self) -> bool:
        return self.verb in ("coordinator", "worker")

    @property
    def is_round(self) -> bool:
        return self.verb in ("allreduce", "aggregate")

    @property
    def lacks_a_stream(self) -> bool:
        """True if a stream has ended before a message that this call needs."""
        return any(message.stream.ending and not message.is_whole for message in self.reads)

    @property
    def has_wrong_header(self) -> bool:
        """True if a count or a rank that has been written rules out a success."""
        if self.verb == "coordinator":
            return any(rank.is_whole and rank.content != rank.stream.sender for rank in self.reads)
        own = self.own
        return own is not None and any(
            message.written >= 4 and message.length != own.length for message in self.reads
        )

    @property
    def must_fail(self) -> bool:
        return self.has_bad_index or self.lacks_a_stream or self.has_wrong_header
