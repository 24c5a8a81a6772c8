"""Cuts each direction of a captured connection into frames, in bounded memory.

Only the first bytes and a checksum of a frame are kept. A *piece* is the bytes of one call to
`feed`, usually one TCP segment. A burst that stops inside a frame is kept as a *suspect*: it may be
a whole frame in a wrong encoding, which `endings` decides.
"""

from collections import deque
from typing import Literal, NamedTuple

from conformance.diagnosis.causes.bursts import Burst
from conformance.spec.arrays import Bits
from conformance.spec.decoder import HEADER_BYTES, SKIMMED_BYTES, Frame, Skimmer

_KEPT_SUSPECTS = 3
_TINY_PIECE_BYTES = 8


class CapturedFrame(NamedTuple):
    """A whole or partial frame: its count, its first bytes, and when it began and ended."""

    length: int
    start: bytes
    checksum: int
    began: float
    ended: float

    @property
    def first_values(self) -> Bits:
        return Frame(self.start[: len(self.start) // 4 * 4]).values


class Suspect(NamedTuple):
    """A burst that stopped inside a frame."""

    burst: Burst
    time: float
    # The position of the burst's first frame in the stream, counted from 1.
    number: int
    # Whether there is an innocent reason for the stop: TCP cut the write, the writer sends tiny
    # pieces, or it has sent a whole frame of this count before.
    is_unremarkable: bool = False


class StreamEnding(NamedTuple):
    how: Literal["close", "reset"]
    time: float


class FrameStream:
    """The frames in one direction of a connection, after the announcement."""

    def __init__(self) -> None:
        # Whole frames that no round has taken yet.
        self.frames: deque[CapturedFrame] = deque()
        self.frame_count = 0
        self.first_count: int | None = None
        self.ending: StreamEnding | None = None
        self.suspects: list[Suspect] = []
        self._skimmer = Skimmer(from_worker=False)
        self._began = self._last = self._burst_time = 0.0
        # The current burst. It is aligned if it began between two frames.
        self._burst_start = b""
        self._burst_size = self._burst_number = 0
        self._is_burst_aligned = True
        # The sizes of the last two pieces.
        self._sizes = 0, 0
        # How many tiny pieces have just come in a row.
        self._tiny_pieces = 0
        # The count of the latest frame that ended exactly at the end of a piece, which is good
        # evidence that the count was read correctly.
        self._proven_count: int | None = None
        self._has_proven_values = False

    def feed(self, data: bytes, time: float) -> bool:
        """Take the next piece of the stream. Return True if it completes a frame."""
        if self._burst_size < SKIMMED_BYTES:
            if not self._burst_size:
                self._burst_time, self._burst_number = time, self.frame_count + 1
            self._burst_start += data[: SKIMMED_BYTES - self._burst_size]
        size = len(data)
        self._sizes = self._sizes[1], size
        self._burst_size += size
        if not self._skimmer.arrived:
            self._began = time
        self._last = time
        self._tiny_pieces = self._tiny_pieces + 1 if size <= _TINY_PIECE_BYTES else 0
        outlines = self._skimmer.skim(data)
        for length, start, checksum in outlines:
            self.frames.append(CapturedFrame(length, start, checksum, self._began, time))
            self._began = time
        if outlines and not self.frame_count:
            self.first_count = outlines[0][0]
        self.frame_count += len(outlines)
        if len(outlines) == 1 and not self._skimmer.arrived:
            self._proven_count = outlines[0][0]
            if self._proven_count:
                self._has_proven_values = True
                # The suspect was a correct frame. The other side had only begun to answer early.
                if self.suspects and self.suspects[-1].number == self.frame_count:
                    self.suspects.pop()
        return bool(outlines)

    def end_burst(self) -> None:
        """End the current burst, because the other side has written."""
        if self._burst_size:
            if (
                self._skimmer.arrived
                and len(self.suspects) < _KEPT_SUSPECTS
                and (suspect := self.last_suspect)
            ):
                self.suspects.append(suspect)
            self._burst_start, self._burst_size = b"", 0
            self._is_burst_aligned = not self._skimmer.arrived

    @property
    def is_framed(self) -> bool:
        """True if the stream has stopped exactly at a frame's end, as other protocols rarely do."""
        return self._has_proven_values or (self.frame_count > 0 and not self._skimmer.arrived)

    @property
    def last_suspect(self) -> Suspect | None:
        """The current burst, if it began between frames and has stopped inside one."""
        if not (self._skimmer.arrived and self._burst_size and self._is_burst_aligned):
            return None
        burst = Burst(self._burst_start, self._burst_size)
        # TCP cuts a long write into equal segments, and a capture may end after any of them.
        is_cut = _TINY_PIECE_BYTES < self._sizes[0] == self._sizes[1] < burst.size
        is_unremarkable = is_cut or self._tiny_pieces > 2 or 0 < burst.count == self._proven_count
        return Suspect(burst, self._burst_time, self._burst_number, is_unremarkable)

    @property
    def remainder(self) -> Suspect | None:
        """The bytes after the last whole frame."""
        if not self._skimmer.arrived:
            return None
        burst = Burst(bytes(self._skimmer.pending), self._skimmer.arrived)
        return Suspect(burst, self._began, self.frame_count + 1)

    @property
    def next_frame(self) -> CapturedFrame | None:
        """The first frame that no round has taken, even if only its count has come."""
        if self.frames:
            return self.frames[0]
        if (rest := self.remainder) and rest.burst.size >= HEADER_BYTES:
            return CapturedFrame(rest.burst.count, rest.burst.start, 0, self._began, self._last)
        return None


class CapturedWorker:
    """A connection whose client has announced a rank, with the frames that it sends and gets."""

    def __init__(self, rank: int, address: str, coordinator: str, joined: float) -> None:
        self.rank, self.address, self.joined = rank, address, joined
        # The address that the worker connected to.
        self.coordinator = coordinator
        self.sends, self.gets = FrameStream(), FrameStream()
        # Whether the piece that completed the rank held nothing after it.
        self.is_announced_alone = False
        # Whether the rank could be the length prefix of another protocol's first message.
        self.may_be_length = False
        # Whether the capture has all of the connection's bytes.
        self.is_whole = True

    @property
    def has_ended(self) -> bool:
        return bool(self.sends.ending or self.gets.ending)
