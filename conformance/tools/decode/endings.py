"""Judges a world's partial frames and its unfinished round, once the whole capture is read."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from conformance.diagnosis.causes import bursts
from conformance.model.events import Ended, Event
from conformance.reports.capture import ranks_in_words
from conformance.spec.decoder import HEADER_BYTES
from conformance.spec.oracle import u32
from conformance.spec.rules import MAX_ELEMENTS, RULES
from conformance.tools.decode.findings import Finding, burst_events, lane
from conformance.tools.decode.rounds import Exchange, different_lengths
from conformance.tools.decode.streams import CapturedWorker, FrameStream, StreamEnding, Suspect

# A correct frame that is written in multiples of this many bytes can be captured with exactly a
# quarter or a half of its values. That looks like a count in bytes, or like float16 values.
_CHUNK = 512
_LONGEST_ANSWER = 8
_VERBS = {"close": "closed", "reset": "reset"}


@dataclass(frozen=True)
class Direction:
    """One direction of a worker's connection, with the ranks at its two ends."""

    sender: int
    receiver: int
    stream: FrameStream
    opposite: FrameStream

    @property
    def has_ended(self) -> bool:
        return bool(self.stream.ending or self.opposite.ending)

    def events(self, suspect: Suspect, due: bytes = b"", meaning: str = "") -> list[Event]:
        shown = burst_events(self.sender, self.receiver, suspect.burst, suspect.time, due, meaning)
        for rank, stream in ((self.sender, self.stream), (self.receiver, self.opposite)):
            if stream.ending:
                shown.append(_event(rank, stream.ending))
        return shown


def directions(workers: Sequence[CapturedWorker]) -> Iterator[Direction]:
    for worker in workers:
        yield Direction(worker.rank, 0, worker.sends, worker.gets)
        yield Direction(0, worker.rank, worker.gets, worker.sends)


def misframings(
    workers: Sequence[CapturedWorker], last_round: int, *, has_findings: bool
) -> list[Finding]:
    """Return the known wrong encodings in the workers' streams.

    A stream that ends with a whole frame is examined only if the world already `has_findings`.
    """
    whole = Counter(
        direction.stream.frames[0].length
        for direction in directions(workers)
        if direction.stream.frames
    )
    lengths = {last_round: whole.most_common(1)[0][0]} if whole else {}
    suspected = [
        direction for direction in directions(workers) if direction.stream.remainder or has_findings
    ]
    return [found for direction in suspected if (found := _misframing(direction, lengths))]


def of_last_round(workers: Sequence[CapturedWorker], unfinished: Exchange | None) -> list[Finding]:
    """Return the findings about leftover bytes, and about the `unfinished` round.

    Once a round has failed or one rank has left, the other ranks may stop at any byte.
    """
    is_mismatch = unfinished is not None and unfinished.kind() == "mismatch"
    ends = [
        direction.stream.ending.time for direction in directions(workers) if direction.stream.ending
    ]
    first_end = min(ends, default=0.0)
    # Rank 0 may have stopped because it lost a worker. The capture may not show that worker, or may
    # time its close by another machine's clock.
    may_have_lost_worker = bool(absent_ranks(workers)) or any(map(_has_left_early, workers))
    findings = []
    for direction in directions(workers):
        is_late = direction.stream.ending is not None and direction.stream.ending.time > first_end
        has_refused = is_mismatch and direction.opposite.next_frame is not None
        is_first = direction.sender != 0 or not may_have_lost_worker
        findings.append(
            _leftover(direction, is_excused=is_late or has_refused, is_surely_first=is_first)
        )
    # Bytes that are not a frame have no real length, so they are not reported as a mismatch.
    has_junk = any(found and found.rule.id == "frame.no-extra-bytes" for found in findings)
    if unfinished and is_mismatch and not has_junk:
        findings.append(different_lengths(unfinished))
    elif unfinished:
        findings.append(_abandonment(unfinished, workers))
    return [found for found in findings if found]


def absent_ranks(workers: Sequence[CapturedWorker]) -> list[int]:
    """Return the ranks below the highest worker's that never joined."""
    ranks = {worker.rank for worker in workers}
    return [rank for rank in range(1, max(ranks, default=0)) if rank not in ranks]


def awaited(workers: Sequence[CapturedWorker], last: Exchange) -> tuple[int, str]:
    """Return the rank to blame for an unfinished round's wait, and words for what is awaited."""
    is_joining = last.number == 1 and not last.answers
    silent = [worker.rank for worker in workers if worker.rank not in last.sent]
    writing = [worker.rank for worker in workers if not worker.sends.frames]
    if is_joining and (absent := absent_ranks(workers)):
        return 0, f"{ranks_in_words(absent)} to join"
    if silent:
        return silent[0], ranks_in_words(silent)
    or_join = "; rank 0 may be waiting for a higher rank to join" if is_joining else ""
    if writing:
        # If every worker is stuck inside its frame, the likelier cause is that rank 0 is not
        # reading.
        slowest = writing[0] if len(writing) < len(workers) else 0
        return slowest, f"rank 0 to read, or {ranks_in_words(writing)} to write, the rest{or_join}"
    return 0, f"the answer of rank 0{or_join}"


def first_reset(workers: Sequence[CapturedWorker]) -> int | None:
    """Return the first rank that reset a connection which the other side had not ended."""
    resets = [
        (ending.time, direction.sender)
        for direction in directions(workers)
        if (ending := direction.stream.ending) and ending.how == "reset"
        if not (direction.opposite.ending and direction.opposite.ending.time <= ending.time)
    ]
    return min(resets)[1] if resets else None


def _has_left_early(worker: CapturedWorker) -> bool:
    """True if the worker ended its connection before rank 0 did, and without a whole answer."""
    own, other = worker.sends.ending, worker.gets.ending
    return bool(own and not worker.gets.frames and not (other and other.time <= own.time))


def _misframing(direction: Direction, lengths: dict[int, int]) -> Finding | None:
    """Return the first wrong encoding, or answer to a rank, among the stream's suspect bursts.

    `lengths` maps the last round's number to the usual length of its whole frames, if it has any.
    """
    last = direction.stream.last_suspect
    for suspect in filter(None, [*direction.stream.suspects, last]):
        if found := _wrong_encoding(
            direction, suspect, lengths.get(suspect.number), suspect is last
        ):
            return found
        is_first = (direction.sender, suspect.number) == (0, 1) and suspect is not last
        if is_first and suspect.burst.size < _LONGEST_ANSWER and _is_answer(direction, suspect):
            return Finding(
                RULES["join.no-answer"],
                suspect.time,
                [0],
                "nothing but frames from rank 0",
                f"it answered the announcement of rank {direction.receiver} with {suspect.burst}",
                direction.events(suspect),
                bursts.ANSWERED_RANK.text,
            )
    return None


def _wrong_encoding(
    direction: Direction, suspect: Suspect, length: int | None, is_last: bool
) -> Finding | None:
    """Return a finding if the suspect is a frame in a known wrong encoding.

    `length` is the round's length, if other frames show it.
    """
    burst, rest = suspect.burst, direction.stream.remainder
    has_junk = rest is not None and rest.burst.count >= bursts.IMPLAUSIBLE_COUNT
    found = bursts.misencoded_frame(burst, length)
    if not found and is_last:
        found = bursts.swapped_count(burst, length, leads_to_junk=has_junk)
    if not found or not found.diagnosis.rule:
        return None
    # Unless the mistake is proven, the burst may be only the start of a correct frame.
    is_proven = has_junk or length == found.meant != burst.count
    is_whole_chunks = (burst.size - HEADER_BYTES) % _CHUNK == 0 and burst.count <= MAX_ELEMENTS
    is_half = found.meant == burst.count and burst.size < HEADER_BYTES + 4 * burst.count
    if not is_proven and (
        suspect.is_unremarkable or (is_whole_chunks and (is_half or not is_last))
    ):
        return None
    is_too_long = burst.size > HEADER_BYTES + 4 * burst.count
    due, meaning = u32(found.meant), f"count {found.meant}"
    return Finding(
        found.diagnosis.rule,
        suspect.time,
        [direction.sender],
        f"{HEADER_BYTES + 4 * found.meant:,} bytes that start with {due.hex()} ({meaning})",
        f"rank {direction.sender} wrote {burst} as frame {suspect.number}",
        direction.events(suspect, due, meaning),
        found.diagnosis.text,
        is_certain=is_proven or is_too_long or direction.has_ended or not is_whole_chunks,
    )


def _is_answer(direction: Direction, suspect: Suspect) -> bool:
    """True if rank 0's first burst is not just the count of the first result, sent early."""
    count, burst = direction.opposite.first_count, suspect.burst
    return count is not None and not burst.start.startswith(u32(count)[: burst.size])


def _leftover(direction: Direction, *, is_excused: bool, is_surely_first: bool) -> Finding | None:
    """Return a finding for the bytes after the stream's last whole frame, if they are a fault.

    A cut frame `is_excused` if its round had already failed. `is_surely_first` says that no unseen
    event can have made the sender stop.
    """
    rest, ending = direction.stream.remainder, direction.stream.ending
    if rest is None:
        return None
    # Only a close is proof. A reset may come from the network, and discards written bytes.
    has_closed = bool(ending and ending.how == "close")
    is_junk = rest.burst.count >= bursts.IMPLAUSIBLE_COUNT
    if is_junk or (rest.burst.size < HEADER_BYTES and ending and not is_excused):
        return Finding(
            RULES["frame.no-extra-bytes" if is_junk else "failure.end-of-stream"],
            rest.time,
            [direction.sender],
            f"frame {rest.number} from rank {direction.sender}, or nothing",
            f"it wrote {rest.burst}, which are not a frame",
            direction.events(rest),
            is_certain=(has_closed and is_surely_first) or (is_junk and rest.burst.size < _CHUNK),
            needs_clock=not is_junk,
        )
    if ending is None or is_excused:
        return None
    count, size = rest.burst.count, HEADER_BYTES + 4 * rest.burst.count
    return Finding(
        RULES["failure.end-of-stream"],
        ending.time,
        [direction.sender],
        f"{size:,} bytes (count {count}) as frame {rest.number} from rank {direction.sender}",
        f"it {_VERBS[ending.how]} the connection after {rest.burst}",
        direction.events(rest),
        "a stream ends inside a frame",
        is_certain=has_closed and is_surely_first,
        needs_clock=True,
    )


def _abandonment(exchange: Exchange, workers: Sequence[CapturedWorker]) -> Finding | None:
    """Return a warning about the first rank that left while its frame for this round was due."""
    due = [direction for direction in directions(workers) if not direction.stream.frames]
    left = [
        (direction.stream.ending, direction.sender) for direction in due if direction.stream.ending
    ]
    if not left:
        return None
    ending, rank = min(left, key=lambda pair: pair[0].time)
    is_all_in = all(worker.sends.frames for worker in workers)
    if rank or not is_all_in:
        seen, diagnosis = "without sending its frame", "a rank leaves during a round"
    else:
        seen = "without answering, as it would if its own length differed or it had timed out"
        diagnosis = "the coordinator gives up on a round"
    return Finding(
        RULES["allreduce.star"],
        ending.time,
        [rank],
        f"a frame from every rank in round {exchange.number}",
        f"rank {rank} {_VERBS[ending.how]} the connection {seen}",
        [*exchange.events(), _event(rank, ending)],
        diagnosis,
        is_certain=False,
        needs_clock=True,
    )


def _event(rank: int, ending: StreamEnding) -> Event:
    return Ended(lane(rank), ending.how, time=ending.time)
