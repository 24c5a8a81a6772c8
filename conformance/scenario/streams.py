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
    """An array whose bits are computed on first use, so that checking a scenario is cheap."""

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
    """The result of a coordinator's round: its own array plus each worker's frame."""

    def __init__(self, own: Array, frames: list["ModelMessage"]) -> None:
        self.length = own.length
        self._own, self._frames = own, frames

    @property
    def exists(self) -> bool:
        """True if every worker's frame is whole and has the right length."""
        return all(message.is_whole and message.length == self.length for message in self._frames)

    @property
    def addends(self) -> list[Bits]:
        return [self._own.bits, *(message.bits for message in self._frames)]

    @cached_property
    def bits(self) -> Bits:
        return rank_order_sum(self.addends)


@dataclass(eq=False, slots=True)
class ModelMessage:
    """A frame or an announcement. A message exists once a call waits for it or a step writes it."""

    stream: "ModelStream"
    # An int is an announced rank. None means that a call waits, and no step has written yet.
    content: Array | Sum | int | None = None
    # The offset in the stream and the size are in bytes. Both are 0 until there is content.
    start: int = 0
    size: int = 0
    # This many of the message's bytes have been written.
    written: int = 0
    reader: "PendingCall | None" = None
    # True once the receiver has read the message, which then takes no room in any buffer.
    is_taken: bool = False
    # True if a round wrote the message. Any NaN in it may then stand for any other.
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
    # `size` adds up the bytes of all messages that have content, written or not.
    size: int = 0
    # `backlog` counts the bytes that have been written and not read.
    backlog: int = 0
    # An unclaimed message has content and no reader. An awaited one has a reader and no content.
    unclaimed: deque[ModelMessage] = field(default_factory=deque)
    awaited: deque[ModelMessage] = field(default_factory=deque)
    # A scripted sender has written only part of this message.
    unfinished: ModelMessage | None = None
    # This is an `Ending` once the sender has ended the stream.
    ending: str = ""
    # True if a reset may have destroyed the stream's unread frames.
    is_lossy: bool = False
    # This is a scripted receiver's `Reading`. "reads again" is ordinary reading.
    reading: str = "reads again"
    # This is the first call that had to fail because of what the stream held or lacked.
    failed_call: "PendingCall | None" = None
    # These faults will strike the next announcement or the next frame.
    faults: list[Fault] = field(default_factory=list)

    def claim(self, reader: "PendingCall") -> ModelMessage:
        """Give the call the next message that no earlier call will read, and return the message."""
        if self.unclaimed:
            message = self.unclaimed.popleft()
        else:
            message = ModelMessage(self)
            self.awaited.append(message)
        message.reader = reader
        return message

    def append(self, content: Array | Sum | int) -> ModelMessage:
        """Give the next message its content, and return the message. No byte is written yet."""
        if self.awaited:
            message = self.awaited.popleft()
        else:
            message = ModelMessage(self)
            self.unclaimed.append(message)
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
        """Let a scripted receiver take all that has been written."""
        while self.unclaimed and self.unclaimed[0].written:
            self.take(self.unclaimed.popleft())


@dataclass(eq=False, slots=True)
class PendingCall:
    """The model's record of a real rank's call, or of a sleep between two calls."""

    rank: int
    verb: str
    line: int
    index: int = 0
    # This is the array that the rank passes to the call.
    own: Array | None = None
    seconds: float = 0.0
    reads: list[ModelMessage] = field(default_factory=list)
    writes: list[ModelMessage] = field(default_factory=list)
    # Only a coordinator's round has a total, which is its right result.
    total: Sum | None = None
    has_bad_index: bool = False
    # True if an earlier round has had to fail.
    follows_failed_round: bool = False
    # True once every correct port can end the call with no further step of the scenario.
    is_due: bool = False

    @property
    def is_join(self) -> bool:
        return self.verb in ("coordinator", "worker")

    @property
    def is_round(self) -> bool:
        return self.verb in ("allreduce", "aggregate")

    @property
    def is_cut_short(self) -> bool:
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
        return self.has_bad_index or self.is_cut_short or self.has_wrong_header
