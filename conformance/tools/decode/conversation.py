"""Reads the start of one connection, to decide whether its client is a worker.

The *opening* is all that the client writes before the server does. If it starts with a plausible
rank, the client becomes a CapturedWorker, which gets all further bytes. If it looks like a wrong
rank, the port gets a finding. Any other connection is a *stray*, and is left out.
"""

import functools

from conformance.diagnosis.causes.bursts import Burst, Misencoding, misencoded_rank
from conformance.diagnosis.causes.mistakes import RANKS
from conformance.model.errors import NoVerdictError
from conformance.model.events import BytesWritten
from conformance.network.capture.segments import Flow, reverse, source_of
from conformance.spec.decoder import HEADER_BYTES, SKIMMED_BYTES, Message
from conformance.spec.oracle import u32
from conformance.spec.rules import MAX_WORLD_SIZE, RULES
from conformance.tools.decode.findings import Finding, burst_events
from conformance.tools.decode.port import Port, Sign
from conformance.tools.decode.streams import CapturedWorker, StreamEnding

# A first number this large is more likely the start of another protocol than a rank.
_FAR_RANK = 2**16
_MOST_EARLY_BYTES = 2**16


class Conversation:
    """The reassembled bytes of both sides of one connection."""

    def __init__(self, port: Port, from_client: Flow) -> None:
        self.port = port
        self.is_followed = True
        self._flow = from_client
        self._worker: CapturedWorker | None = None
        self._opening = Burst(b"", 0)
        self._is_opening = True
        self._opened = 0.0
        # The client's first bytes, if they are not a rank that a coordinator could accept.
        self._refused: Burst | None = None
        # The pieces that the server wrote before the client's rank was known, with their times.
        self._early_answer: list[tuple[bytes, float]] = []

    def client_wrote(self, data: bytes, time: float) -> None:
        if self._is_opening:
            before = self._opening
            start = before.start + data[: SKIMMED_BYTES - len(before.start)]
            self._opening = Burst(start, before.size + len(data))
            if not (self._worker or self._refused):
                self._read_rank(before, data, time)
                return
        if worker := self._worker:
            self._sent(worker, data, time)

    def server_wrote(self, data: bytes, time: float) -> None:
        if worker := self._worker:
            if self._is_opening:
                self._end_opening(is_answered=True)
            had_none = not worker.gets.frames
            worker.sends.end_burst()
            if worker.gets.feed(data, time):
                self.port.world_of[worker].frames_came(worker, worker.gets, had_none=had_none)
        elif self._refused:
            self._end_opening(is_answered=True)
        else:
            # A capture can hold the server's bytes before the client's rank, so keep them for now.
            self._early_answer.append((data, time))
            held = sum(len(piece) + SKIMMED_BYTES for piece, _ in self._early_answer)
            if held > _MOST_EARLY_BYTES:
                self._leave_out()

    def ended(self, ending: StreamEnding, *, by_client: bool) -> None:
        if self._worker:
            stream = self._worker.sends if by_client else self._worker.gets
            stream.ending = stream.ending or ending

    def spoil(self, problem: NoVerdictError) -> None:
        """Stop following this connection, because the capture lacks some of its bytes."""
        self.port.problem = self.port.problem or problem
        if self._worker:
            self._worker.is_whole = False
        elif self._refused:
            self._end_opening(is_answered=False, is_whole=False)
        self.is_followed = False

    def finish(self) -> None:
        if not (self.is_followed and self._is_opening):
            return
        # A short opening counts as a wrong rank only if it cannot be the start of a rank below 256.
        if not (self._worker or self._refused) and any(self._opening.start[1:]):
            self._refused = self._opening
        self._end_opening(is_answered=False)

    def _sent(self, worker: CapturedWorker, data: bytes, time: float) -> None:
        had_none = not worker.sends.frames
        worker.gets.end_burst()
        if worker.sends.feed(data, time):
            self.port.world_of[worker].frames_came(worker, worker.sends, had_none=had_none)

    def _read_rank(self, before: Burst, data: bytes, time: float) -> None:
        """Look for a rank in the opening, which is the bytes `before` and the new `data`."""
        if not before.size:
            self._opened = time
        opening = self._opening
        if _is_rank_short(before.size, data):
            self._refused = before
        elif opening.size < HEADER_BYTES:
            return
        elif 0 < opening.count < _FAR_RANK:
            addresses = source_of(self._flow), source_of(reverse(self._flow))
            worker = self._worker = CapturedWorker(opening.count, *addresses, time)
            worker.is_announced_alone = opening.size == HEADER_BYTES
            self.port.join(worker)
            while self._early_answer:
                self.server_wrote(*self._early_answer.pop(0))
            if rest := data[HEADER_BYTES - before.size :]:
                self._sent(worker, rest, time)
        elif opening.size == HEADER_BYTES or self._finding_of(opening):
            self._refused = opening
        else:
            self._leave_out()

    def _end_opening(self, *, is_answered: bool, is_whole: bool = True) -> None:
        """Judge the complete opening: note a wrong rank, or signs of another protocol."""
        self._is_opening, opening, refused = False, self._opening, self._refused
        if self._worker:
            rank = self._worker.rank
            self._worker.may_be_length = any(_is_length(rank, size, opening) for size in (4, 8))
            return
        if not (refused and (finding := self._finding_of(refused))):
            self._leave_out()
            return
        has_frame = _has_frame(opening, HEADER_BYTES) or (
            opening.size > HEADER_BYTES and _misencoding(opening)
        )
        is_length = any(_is_length(rank, refused.size, opening) for rank in finding.ranks)
        if is_length and not has_frame:
            self._leave_out()
            return
        self.is_followed = False
        self.port.findings.append(finding)
        is_alone = refused.size == HEADER_BYTES or finding.ranks
        is_silent = is_whole and not (is_answered or self._early_answer)
        if finding.is_certain and (has_frame or (is_alone and is_silent)):
            sign = Sign.FRAME if has_frame else Sign.RANK
            self.port.sign_of_findings = max(self.port.sign_of_findings, sign)

    def _finding_of(self, first: Burst) -> Finding | None:
        """Return the wrong announcement that the client's `first` bytes look like, if any."""
        address = source_of(self._flow)
        if found := _misencoding(first):
            return _misencoded(found, first, address, self._opened)
        if first.start.startswith(u32(0)):
            return _rank_zero(first, address, self._opened)
        if _has_frame(self._opening, HEADER_BYTES):
            return _far_rank(self._opening, address, self._opened)
        return None

    def _leave_out(self) -> None:
        self.is_followed, self._early_answer = False, []
        self.port.strays += 1


def _is_rank_short(size: int, data: bytes) -> bool:
    """True if the first `size` bytes were a rank of one or two bytes.

    That shows when `data`, the next write, is a count or a frame and lacks the zeros that would
    complete a small rank.
    """
    sizes = HEADER_BYTES, HEADER_BYTES + 4 * Message(data).header
    return size in (1, 2) and len(data) in sizes and any(data[: HEADER_BYTES - size])


def _is_length(number: int, width: int, opening: Burst) -> bool:
    """True if the first `width` bytes, which read as `number`, could be a length prefix.

    Many other protocols start with one. It gives the message's size with or without the prefix.
    """
    return opening.size > width and opening.size in (number, width + number)


def _has_frame(burst: Burst, at: int) -> bool:
    """True if the bytes from `at` on are one non-empty frame, with a count in either byte order."""
    count = burst.start[at : at + HEADER_BYTES]
    sizes = [HEADER_BYTES + 4 * int.from_bytes(count, order) for order in ("little", "big")]
    return any(count) and burst.size - at in sizes


@functools.cache
def _ranks_by_encoding() -> dict[bytes, int]:
    """Map each known wrong encoding of a rank to that rank, except zeros, which mean rank 0."""
    ranks = {
        encode(rank): rank for encode in RANKS.values() for rank in range(MAX_WORLD_SIZE, 0, -1)
    }
    return {written: rank for written, rank in ranks.items() if any(written)}


def _misencoding(burst: Burst) -> Misencoding | None:
    """Return the mistake if the burst is a wrongly encoded rank, alone or before one frame."""
    for size in (8, 4, 3, 2, 1):
        rank = _ranks_by_encoding().get(burst.start[:size])
        if rank and (burst.size == size or burst.start[size:] == u32(0) or _has_frame(burst, size)):
            return misencoded_rank(burst, rank)
    return None


def _misencoded(found: Misencoding, burst: Burst, address: str, time: float) -> Finding:
    due, meaning = u32(found.meant), f"rank {found.meant}"
    return Finding(
        RULES["join.rank-little-endian"],
        time,
        [found.meant],
        f"{due.hex()} ({meaning}) as the first bytes from {address}",
        f"it wrote {burst}",
        burst_events(found.meant, 0, burst, time, due, meaning),
        found.diagnosis.text,
    )


def _rank_zero(burst: Burst, address: str, time: float) -> Finding:
    return Finding(
        RULES["join.worker-rank-positive"],
        time,
        [],
        f"a rank above 0 from {address}",
        f"it wrote {burst}",
        [BytesWritten(address, burst.start, burst.size, "rank 0", time=time)],
        "a worker announces rank 0",
    )


def _far_rank(burst: Burst, address: str, time: float) -> Finding:
    return Finding(
        RULES["join.rank-little-endian"],
        time,
        [],
        f"a rank below {_FAR_RANK:,} from {address}",
        f"it wrote {burst}",
        [
            BytesWritten(
                address, burst.start, burst.size, f"rank {burst.count:,} and a frame", time=time
            )
        ],
        "a frame follows a rank that is far out of range",
        is_certain=False,
    )
