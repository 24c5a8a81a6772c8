"""Groups the frames of one captured world into rounds as they arrive, and judges the world.

A round is taken as soon as every stream of the world has a whole frame waiting.
"""

from collections import deque
from typing import NamedTuple

from conformance.model.capture import CapturedWorld, Member, RoundKind
from conformance.model.errors import NoVerdictError
from conformance.reports.capture import ranks_in_words
from conformance.spec.rules import RULES
from conformance.tools.decode import doubts, endings, rounds
from conformance.tools.decode.findings import Finding, frame_event
from conformance.tools.decode.rounds import Exchange
from conformance.tools.decode.streams import CapturedWorker, FrameStream

# The limit on listed rounds, for all worlds together. A round counts once for each of its workers.
LISTED_ROUNDS = 50_000
LAST_ROUNDS = 10
MOST_UNANSWERED = 256
# Checking the values' byte order costs more than all other work on a round, so only the first
# all-reduces are checked. Their values may all be zeros, so numbers 8, 16, 32 and so on are too.
_ALWAYS_CHECKED_ROUNDS = 4
_STALL_SECONDS = 1.0


class CaptureEnd(NamedTuple):
    """What is known about the capture once it has been read to its end."""

    time: float
    # Whether the file ends inside a packet, which shows that the traffic continued.
    is_cut_short: bool
    # Whether all packets were in the order of their times.
    is_in_order: bool


class Allowance:
    """How many more rounds the reports may list. All worlds share one allowance."""

    def __init__(self) -> None:
        self.rounds = LISTED_ROUNDS


class WorldDecoder:
    def __init__(self, port: int, address: str, allowance: Allowance) -> None:
        self.workers: list[CapturedWorker] = []
        self.shown = CapturedWorld(port, [Member(0, address)])
        self.remarks: list[str] = []
        self.good_rounds = 0
        # The length and checksum of the first result with values.
        self.first_answer: tuple[int, int] | None = None
        # `finish` sets these: the first certain fault with the warnings before it, and the reason
        # why the world cannot pass, if there is one.
        self.findings: list[Finding] = []
        self.doubt: NoVerdictError | None = None
        self._allowance = allowance
        self._members = {0: self.shown.members[0]}
        # The earliest finding for each rule, diagnosis and certainty.
        self._findings: dict[tuple[str, str | None, bool], Finding] = {}
        self._last: deque[tuple[Exchange, RoundKind, int, float]] = deque(maxlen=LAST_ROUNDS)
        # The latest round, if it looks like a broadcast and so needs a barrier to follow.
        self._open_broadcast: Exchange | None = None
        self._idle_since = 0.0
        self._all_reduces = 0
        # How many streams have no frame waiting.
        self._empty_count = 0
        self._is_forming_rounds = True
        self._last_kind: RoundKind | None = None
        self._is_checking_layout = False
        self._failed_layout: NoVerdictError | None = None
        self._far_ahead: Finding | None = None
        self._early_answer: NoVerdictError | None = None

    @property
    def has_duplicate(self) -> bool:
        return any(rule == "join.duplicate-rank" for rule, _, _ in self._findings)

    def may_take(self, rank: int) -> bool:
        """True if a worker that announces `rank` now belongs to this join, and not a new one."""
        if self.shown.round_count or all(worker.has_ended for worker in self.workers):
            return False
        may_be_over = any(worker.has_ended or not worker.is_whole for worker in self.workers)
        return not (rank in self._members and may_be_over)

    def worker_of(self, rank: int) -> CapturedWorker | None:
        return (
            next(worker for worker in self.workers if worker.rank == rank)
            if rank in self._members
            else None
        )

    def admit(self, worker: CapturedWorker) -> None:
        self.workers.append(worker)
        self._members[worker.rank] = Member(worker.rank, worker.address, worker.joined)
        self._idle_since = worker.joined
        self._empty_count += _empty_streams([worker])

    def release(self, coordinator: str) -> list[CapturedWorker]:
        """Remove and return the workers that connected to this address, before any round."""
        released = [worker for worker in self.workers if worker.coordinator == coordinator]
        for worker in released:
            self.workers.remove(worker)
            del self._members[worker.rank]
        self._empty_count -= _empty_streams(released)
        self._members[0].address = self.workers[0].coordinator
        return released

    def note(self, finding: Finding) -> None:
        kind = finding.rule.id, finding.diagnosis, finding.is_certain
        if kind not in self._findings or finding.time < self._findings[kind].time:
            self._findings[kind] = finding

    def frames_came(self, worker: CapturedWorker, stream: FrameStream, *, had_none: bool) -> None:
        """Take each round that the stream's new frames complete.

        `had_none` says that no frame was waiting in the stream before them.
        """
        if not self._is_forming_rounds:
            stream.frames.clear()
            return
        if had_none:
            self._empty_count -= 1
        while not self._empty_count:
            self._take_round()
        if len(stream.frames) > MOST_UNANSWERED:
            self._give_up_rounds(worker, stream)

    def finish(self, end: CaptureEnd, lack: NoVerdictError | None) -> None:
        """Set `findings` and `doubt`. `lack` says why part of the world may not be captured."""
        self.workers.sort(key=lambda worker: worker.rank)
        if self._far_ahead and end.is_in_order:
            self.note(self._far_ahead)
        unfinished = self._judge_endings(end)
        # Which rank stopped first is known only if all ranks were captured, by one clock.
        doubt = lack or self._early_answer
        findings = [found for found in self._findings.values() if not (doubt and found.needs_clock)]
        findings.sort(key=lambda found: (found.time, not found.is_certain))
        for finding in findings:
            self.findings.append(finding)
            if finding.is_certain:
                break
        else:
            self.doubt = doubt or self._why_no_pass(unfinished)
        if findings:
            self.shown.trouble_time, self.shown.trouble_ranks = findings[0].time, findings[0].ranks
        self.shown.rounds += [
            exchange.as_round(kind, slowest, wait) for exchange, kind, slowest, wait in self._last
        ]
        self._describe_members()

    def _why_no_pass(self, unfinished: NoVerdictError | None) -> NoVerdictError | None:
        port = self.shown.port
        for finding in self.findings:
            # A real mismatch ends a world. If this world continued, those frames were from `send`.
            went_on = self._last_kind in ("all-reduce", "barrier") and not unfinished
            if not (finding.rule.id == "mismatch.is-an-error" and went_on):
                return doubts.warning(port, finding.title)
        if self._far_ahead:
            return NoVerdictError(f"on port {port}, {self._far_ahead.seen}")
        if doubt := self._failed_layout or unfinished:
            return doubt
        if not self.good_rounds:
            return doubts.no_round(port)
        rank = endings.first_reset(self.workers)
        return None if rank is None else doubts.reset(port, rank)

    def _take_round(self) -> None:
        sent = {worker.rank: worker.sends.frames.popleft() for worker in self.workers}
        answers = {worker.rank: worker.gets.frames.popleft() for worker in self.workers}
        self._empty_count = _empty_streams(self.workers)
        exchange = Exchange(self.shown.round_count + 1, sent, answers)
        kind = exchange.kind()
        self._judge(exchange, kind)
        self._record(exchange, kind, *exchange.slowest(self._idle_since))
        self._idle_since = max([frame.ended for frame in answers.values()])

    def _judge(self, exchange: Exchange, kind: RoundKind) -> None:
        if self._open_broadcast and kind != "barrier":
            # No barrier followed, so that was no broadcast: the workers' arrays were empty.
            self.note(rounds.different_lengths(self._open_broadcast))
        if self._is_checking_layout and not exchange.is_agreement():
            self._failed_layout = doubts.failed_layout(self.shown.port, exchange.number)
        self._is_checking_layout = kind == "broadcast" and exchange.is_layout()
        needs_barrier = kind == "broadcast" and not self._is_checking_layout
        self._open_broadcast = exchange if needs_barrier else None
        if kind == "mismatch":
            self.note(rounds.different_lengths(exchange))
        elif len({frame.checksum for frame in exchange.answers.values()}) > 1:
            self.note(rounds.different_answers(exchange))
        elif kind != "broadcast":
            self.good_rounds += 1
            if not self._early_answer and (rank := exchange.overtaken_rank()):
                self._early_answer = doubts.early_answer(self.shown.port, exchange.number, rank)
        if not self.first_answer and (answer := exchange.answers[self.workers[0].rank]).length:
            self.first_answer = answer.length, answer.checksum
        if kind == "all-reduce":
            self._all_reduces += 1
            if self._all_reduces <= _ALWAYS_CHECKED_ROUNDS or self._all_reduces.bit_count() == 1:
                for finding in rounds.swapped_values(exchange):
                    self.note(finding)

    def _record(self, exchange: Exchange, kind: RoundKind, slowest: int, wait: float) -> None:
        self.shown.round_count += 1
        self._last_kind = kind
        self._members[slowest].rounds_slowest += 1
        self._members[slowest].wait_caused += wait
        if self._allowance.rounds > 0:
            self._allowance.rounds -= len(self.workers)
            self.shown.rounds.append(exchange.as_round(kind, slowest, wait))
        else:
            self._last.append((exchange, kind, slowest, wait))

    def _give_up_rounds(self, worker: CapturedWorker, stream: FrameStream) -> None:
        """Stop forming rounds, since one stream is too far ahead for its frames to be rounds."""
        sender, receiver = (worker.rank, 0) if stream is worker.sends else (0, worker.rank)
        self._far_ahead = Finding(
            RULES["allreduce.star"],
            stream.frames[1].began,
            [sender],
            "one frame from each rank in a round",
            f"rank {sender} is over {MOST_UNANSWERED} frames ahead of another rank",
            [frame_event(sender, receiver, stream.frames[index]) for index in (0, 1)],
            "the frames are not rounds",
            is_certain=False,
            needs_clock=True,
        )
        self._is_forming_rounds = False
        for direction in endings.directions(self.workers):
            direction.stream.frames.clear()

    def _judge_endings(self, end: CaptureEnd) -> NoVerdictError | None:
        """Note how the streams ended. Return a doubt if the last round may have hung."""
        sent = {worker.rank: frame for worker in self.workers if (frame := worker.sends.next_frame)}
        answers = {
            worker.rank: frame for worker in self.workers if (frame := worker.gets.next_frame)
        }
        last = Exchange(self.shown.round_count + 1, sent, answers)
        is_open = self._is_forming_rounds and bool(sent or answers)
        readable = [worker for worker in self.workers if worker.is_whole]
        misframed = endings.misframings(readable, last.number, has_findings=bool(self._findings))
        leftovers = endings.of_last_round(readable, last if is_open else None)
        for finding in misframed or leftovers:
            self.note(finding)
        if len(readable) < len(self.workers):
            return None
        has_ended = any(worker.has_ended for worker in self.workers)
        if self._open_broadcast and not is_open and has_ended:
            self.note(rounds.different_lengths(self._open_broadcast))
        since = self._idle_since
        if is_open:
            since = max(frame.ended for frame in [*sent.values(), *answers.values()])
            self._record_unfinished(last, since, end.time, is_explained=bool(misframed))
        elif not (self._open_broadcast or self._is_checking_layout or self._has_remainder()):
            return None
        where = f"round {last.number} on port {self.shown.port}"
        unfinished = doubts.unfinished(where, endings.awaited(self.workers, last)[1])
        if end.is_cut_short and not has_ended and end.time - since < _STALL_SECONDS:
            self.remarks.append(unfinished.cause)
            return None
        return unfinished

    def _record_unfinished(
        self, last: Exchange, since: float, now: float, *, is_explained: bool
    ) -> None:
        ends = [direction.stream.ending for direction in endings.directions(self.workers)]
        until = min((ending.time for ending in ends if ending), default=now)
        wait = 0.0 if is_explained else max(0.0, until - since)
        self._record(last, "unfinished", endings.awaited(self.workers, last)[0], wait)

    def _has_remainder(self) -> bool:
        return any(worker.sends.remainder or worker.gets.remainder for worker in self.workers)

    def _describe_members(self) -> None:
        for direction in endings.directions(self.workers):
            member, ending = self._members[direction.sender], direction.stream.ending
            if ending and (member.left is None or ending.time < member.left):
                member.left = ending.time
        self.shown.members = [self._members[rank] for rank in sorted(self._members)]
        if absent := endings.absent_ranks(self.workers):
            self.remarks.append(
                f"no {ranks_in_words(absent)} on port {self.shown.port}: it never joined, or its"
                " packets did not pass where the capture was taken"
            )


def _empty_streams(workers: list[CapturedWorker]) -> int:
    """Count the workers' streams that have no whole frame waiting."""
    count = 0
    for worker in workers:
        if not worker.sends.frames:
            count += 1
        if not worker.gets.frames:
            count += 1
    return count
