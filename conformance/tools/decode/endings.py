"""Judging how a world's streams end, once the whole capture has been read."""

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

# A right frame that is written in chunks can be caught at exactly a quarter or a half.
_CHUNK = 512
_LONGEST_ANSWER = 8
_VERBS = {"close": "closed", "reset": "reset"}


@dataclass(frozen=True)
class Direction:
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
            shown += [_event(rank, stream.ending)] if stream.ending else []
        return shown


def directions(workers: Sequence[CapturedWorker]) -> Iterator[Direction]:
    for worker in workers:
        yield Direction(worker.rank, 0, worker.sends, worker.gets)
        yield Direction(0, worker.rank, worker.gets, worker.sends)


def misframings(
    workers: Sequence[CapturedWorker], last_round: int, *, is_amiss: bool
) -> list[Finding]:
    """A stream that ends in step is looked at only if something else is amiss."""
    whole = Counter(it.stream.frames[0].length for it in directions(workers) if it.stream.frames)
    lengths = {last_round: whole.most_common(1)[0][0]} if whole else {}
    suspected = [it for it in directions(workers) if it.stream.remainder or is_amiss]
    return [found for it in suspected if (found := _misframing(it, lengths))]


def of_last_round(workers: Sequence[CapturedWorker], unfinished: Exchange | None) -> list[Finding]:
    """Once a round has failed or one rank has gone, the others may stop anywhere."""
    is_mismatch = unfinished is not None and unfinished.kind() == "mismatch"
    ends = [it.stream.ending.time for it in directions(workers) if it.stream.ending]
    first_end = min(ends, default=0.0)
    # Rank 0 may have lost a worker that the capture does not show, or shows by another clock.
    may_have_lost_one = bool(absent_ranks(workers)) or any(map(_has_walked_out, workers))
    findings = []
    for it in directions(workers):
        is_late = it.stream.ending is not None and it.stream.ending.time > first_end
        has_refused = is_mismatch and it.opposite.next_frame is not None
        is_first = bool(it.sender) or not may_have_lost_one
        findings.append(_leftover(it, is_excused=is_late or has_refused, is_surely_first=is_first))
    # Bytes that are no frame have no length to differ in.
    has_junk = any(it and it.rule.id == "frame.no-extra-bytes" for it in findings)
    if unfinished and is_mismatch and not has_junk:
        findings.append(different_lengths(unfinished))
    elif unfinished:
        findings.append(_abandonment(unfinished, workers))
    return [it for it in findings if it]


def absent_ranks(workers: Sequence[CapturedWorker]) -> list[int]:
    ranks = {worker.rank for worker in workers}
    return [rank for rank in range(1, max(ranks, default=0)) if rank not in ranks]


def awaited(workers: Sequence[CapturedWorker], last: Exchange) -> tuple[int, str]:
    """The rank to charge with an unfinished round's wait, and what it waits for in words."""
    is_joining = last.number == 1 and not last.answers
    silent = [worker.rank for worker in workers if worker.rank not in last.sent]
    writing = [worker.rank for worker in workers if not worker.sends.frames]
    if is_joining and (absent := absent_ranks(workers)):
        return 0, f"{ranks_in_words(absent)} to join"
    if silent:
        return silent[0], ranks_in_words(silent)
    or_join = "; rank 0 may be waiting for a higher rank to join" * is_joining
    if writing:
        # A large frame stalls in the same way when nobody reads it.
        slowest = writing[0] if len(writing) < len(workers) else 0
        return slowest, f"rank 0 to read, or {ranks_in_words(writing)} to write, the rest{or_join}"
    return 0, f"the answer of rank 0{or_join}"


def first_reset(workers: Sequence[CapturedWorker]) -> int | None:
    """The first rank to reset a connection that the other side had not closed."""
    resets = [
        (ending.time, way.sender)
        for way in directions(workers)
        if (ending := way.stream.ending) and ending.how == "reset"
        if not (way.opposite.ending and way.opposite.ending.time <= ending.time)
    ]
    return min(resets)[1] if resets else None


def _has_walked_out(worker: CapturedWorker) -> bool:
    """Whether it ended its connection before rank 0 did, with no whole answer."""
    own, other = worker.sends.ending, worker.gets.ending
    return bool(own and not worker.gets.frames and not (other and other.time <= own.time))


def _misframing(it: Direction, lengths: dict[int, int]) -> Finding | None:
    """A known wrong encoding. `lengths` has what the other ranks sent, by round."""
    last = it.stream.last_suspect
    for suspect in filter(None, [*it.stream.suspects, last]):
        if found := _wrong_encoding(it, suspect, lengths.get(suspect.number), suspect is last):
            return found
        is_first = (it.sender, suspect.number) == (0, 1) and suspect is not last
        if is_first and suspect.burst.size < _LONGEST_ANSWER and _is_answer(it, suspect):
            return Finding(
                RULES["join.no-answer"],
                suspect.time,
                [0],
                "nothing but frames from rank 0",
                f"it answered the announcement of rank {it.receiver} with {suspect.burst}",
                it.events(suspect),
                bursts.ANSWERED_RANK.text,
            )
    return None


def _wrong_encoding(
    it: Direction, suspect: Suspect, length: int | None, is_last: bool
) -> Finding | None:
    burst, rest = suspect.burst, it.stream.remainder
    has_junk = rest is not None and rest.burst.count >= bursts.IMPLAUSIBLE_COUNT
    found = bursts.misencoded_frame(burst, length)
    if not found and is_last:
        found = bursts.swapped_count(burst, length, leads_to_junk=has_junk)
    if not found or not found.diagnosis.rule:
        return None
    # Otherwise it may be a right frame, of which just that much has come.
    is_proven = has_junk or length == found.meant != burst.count
    is_round_size = (burst.size - HEADER_BYTES) % _CHUNK == 0 and burst.count <= MAX_ELEMENTS
    is_half = found.meant == burst.count and burst.size < HEADER_BYTES + 4 * burst.count
    if not is_proven and (suspect.is_unremarkable or (is_round_size and (is_half or not is_last))):
        return None
    is_too_long = burst.size > HEADER_BYTES + 4 * burst.count
    due, meaning = u32(found.meant), f"count {found.meant}"
    return Finding(
        found.diagnosis.rule,
        suspect.time,
        [it.sender],
        f"{HEADER_BYTES + 4 * found.meant:,} bytes that start with {due.hex()} ({meaning})",
        f"rank {it.sender} wrote {burst} as frame {suspect.number}",
        it.events(suspect, due, meaning),
        found.diagnosis.text,
        is_certain=is_proven or is_too_long or it.has_ended or not is_round_size,
    )


def _is_answer(it: Direction, suspect: Suspect) -> bool:
    """As opposed to the count of a result, sent early."""
    first = it.opposite.first_count
    return first is not None and not suspect.burst.start.startswith(
        u32(first)[: suspect.burst.size]
    )


def _leftover(it: Direction, *, is_excused: bool, is_surely_first: bool) -> Finding | None:
    """Bytes after the last whole frame. A frame may be cut short because its round had failed."""
    rest, ending = it.stream.remainder, it.stream.ending
    if rest is None:
        return None
    # A reset may come from the network, and discards what its sender had already written.
    has_closed = bool(ending and ending.how == "close")
    is_junk = rest.burst.count >= bursts.IMPLAUSIBLE_COUNT
    if is_junk or (rest.burst.size < HEADER_BYTES and ending and not is_excused):
        return Finding(
            RULES["frame.no-extra-bytes" if is_junk else "failure.end-of-stream"],
            rest.time,
            [it.sender],
            f"frame {rest.number} from rank {it.sender}, or nothing",
            f"it wrote {rest.burst}, which are no frame",
            it.events(rest),
            is_certain=(has_closed and is_surely_first) or (is_junk and rest.burst.size < _CHUNK),
            needs_clock=not is_junk,
        )
    if ending is None or is_excused:
        return None
    size = HEADER_BYTES + 4 * rest.burst.count
    return Finding(
        RULES["failure.end-of-stream"],
        ending.time,
        [it.sender],
        f"{size:,} bytes (count {rest.burst.count}) as frame {rest.number} from rank {it.sender}",
        f"it {_VERBS[ending.how]} the connection after {rest.burst}",
        it.events(rest),
        "a stream ends inside a frame",
        is_certain=has_closed and is_surely_first,
        needs_clock=True,
    )


def _abandonment(exchange: Exchange, workers: Sequence[CapturedWorker]) -> Finding | None:
    """The first rank to leave while its frame for this round was due."""
    due = [it for it in directions(workers) if not it.stream.frames]
    left = [(it.stream.ending, it.sender) for it in due if it.stream.ending]
    if not left:
        return None
    ending, rank = min(left, key=lambda it: it[0].time)
    is_all_in = all(worker.sends.frames for worker in workers)
    if rank or not is_all_in:
        seen, diagnosis = "without sending its own", "a rank leaves during a round"
    else:
        seen = "without answering, as it does if its own length is another"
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
