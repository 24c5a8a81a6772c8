"""Decodes what a scripted peer wrote, from a case's events into messages."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from conformance.model.events import BytesWritten, Ended, Event, Reply
from conformance.spec.arrays import Bits, patterns
from conformance.spec.decoder import Decoder, Frame


@dataclass(eq=False)
class SentMessage:
    """An announcement or a frame that a scripted peer wrote, in whole or in part."""

    time: float
    # True if the message was written ahead: no adapter had replied since the peer's previous
    # message, so the port may have received both together.
    is_queued: bool
    # The rank or the count, once all four of its bytes are written.
    header: int | None = None
    size: int = 0
    is_complete: bool = False
    # The byte offsets at which one write ended and the next began.
    cuts: tuple[int, ...] = ()
    values: Bits = field(default_factory=lambda: patterns([]))


class Traffic:
    """The messages that one scripted peer wrote, and how its connection ended."""

    def __init__(self, lane: str, events: Iterable[Event], *, from_worker: bool) -> None:
        self.lane = lane
        self.messages: list[SentMessage] = []
        self.ending: Ended | None = None
        self._from_worker = from_worker
        self._decoder = Decoder(from_worker=from_worker)
        self._is_unanswered = False
        for event in events:
            if isinstance(event, Reply):
                self._is_unanswered = False
            elif event.lane == lane and isinstance(event, BytesWritten):
                self._add(event)
            elif event.lane == lane and isinstance(event, Ended):
                self.ending = self.ending or event

    @property
    def rank(self) -> int | None:
        """The rank that a scripted worker announced, or None if it wrote no whole rank."""
        return self.messages[0].header if self._from_worker and self.messages else None

    @property
    def frames(self) -> list[SentMessage]:
        return self.messages[1:] if self._from_worker else self.messages

    @property
    def hung_up(self) -> bool:
        return self.ending is not None and self.ending.how != "by the other side"

    def _add(self, wrote: BytesWritten) -> None:
        decoder = self._decoder
        if decoder.pending:
            self.messages[-1].cuts += (len(decoder.pending),)
        # An event keeps only the start of a long write, so zeros stand in for the rest.
        decoder.feed(wrote.data.ljust(wrote.size, b"\0"))
        while decoder.pending:
            if not self.messages or self.messages[-1].is_complete:
                self.messages.append(SentMessage(wrote.time, self._is_unanswered))
            sent, message = self.messages[-1], decoder.peek()
            sent.header, sent.size = decoder.header, len(decoder.pending)
            self._is_unanswered = True
            if message is None:
                return
            sent.size, sent.is_complete = len(message.raw), True
            if isinstance(message, Frame):
                sent.values = message.values[: len(wrote.data) // 4]
            decoder.advance(message)
