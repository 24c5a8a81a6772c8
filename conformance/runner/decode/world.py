"""One world of a capture: its workers' frames become rounds as they arrive."""

from collections import deque

from conformance.model.capture import CapturedWorld, Member, RoundKind
from conformance.reports.capture import first_few
from conformance.runner.decode import endings, rounds
from conformance.runner.decode.findings import Finding, frame_event
from conformance.runner.decode.rounds import Exchange
from conformance.runner.decode.streams import FrameStream, Worker
from conformance.spec.rules import RULES

# Of all worlds together: a round counts once for each of its workers.
LISTED_ROUNDS = 50_000
LAST_ROUNDS = 10
MOST_UNANSWERED = 256
# A wrong byte order shows from the start, and looking costs more than all the rest.
_ROUNDS_LOOKED_INTO = 4


class Allowance:
    """How many more rounds may be listed."""

    def __init__(self) -> None:
        self.rounds = LISTED_ROUNDS


class WorldDecoder:
    def __init__(self, port: int, address: str, allowance: Allowance) -> None:
        self.workers: list[Worker] = []
        self.shown = CapturedWorld(port, [Member(0, address)])
        self.remarks: list[str] = []
        self._allowance = allowance
        self._members = {0: self.shown.members[0]}
        # The first of each kind.
        self._findings: dict[tuple[str, str | None, bool], Finding] = {}
        self._last: deque[tuple[Exchange, RoundKind, int, float]] = deque(maxlen=LAST_ROUNDS)
        self._open_broadcast: Exchange | None = None
        self._idle_since = 0.0
        self._looked_into = 0
        self._lacking = 0
        self._is_rounds = True

    def may_take(self, rank: int) -> bool:
        """Whether a worker that announces itself now belongs to this join, and not to a new one."""
        if self.shown.round_count or all(it.has_ended for it in self.workers):
            return False
        return not (rank in self._members and any(it.has_ended for it in self.workers))

    def worker_of(self, rank: int) -> Worker | None:
        return next(it for it in self.workers if it.rank == rank) if rank in self._members else None

    def admit(self, worker: Worker) -> None:
        self.workers.append(worker)
        self._members[worker.rank] = Member(worker.rank, worker.address, worker.joined)
        self._idle_since = worker.joined
        self._lacking += 2

    def note(self, finding: Finding) -> None:
        kind = finding.rule.id, finding.diagnosis, finding.is_certain
        if kind not in self._findings or finding.time < self._findings[kind].time:
            self._findings[kind] = finding

    def frames_came(self, worker: Worker, stream: FrameStream, *, had_none: bool) -> None:
        if not self._is_rounds:
            stream.frames.clear()
            return
        self._lacking -= had_none
        while not self._lacking:
            self._take_round()
        if len(stream.frames) > MOST_UNANSWERED:
            self._give_up_rounds(worker, stream)

    def finish(self, now: float) -> list[Finding]:
        """The first certain fault, and the warnings that came before it."""
        self.workers.sort(key=lambda it: it.rank)
        self._judge_endings(now)
        findings = sorted(self._findings.values(), key=lambda it: (it.time, not it.is_certain))
        end = next((index for index, it in enumerate(findings) if it.is_certain), len(findings))
        findings = findings[: end + 1]
        if findings:
            self.shown.trouble_time, self.shown.trouble_ranks = findings[0].time, findings[0].ranks
        self.shown.rounds += [
            it.as_round(kind, slowest, wait) for it, kind, slowest, wait in self._last
        ]
        self._describe_members()
        return findings

    def _take_round(self) -> None:
        sent = {it.rank: it.sends.frames.popleft() for it in self.workers}
        answers = {it.rank: it.gets.frames.popleft() for it in self.workers}
        self._lacking = sum([(not it.sends.frames) + (not it.gets.frames) for it in self.workers])
        exchange = Exchange(self.shown.round_count + 1, sent, answers)
        kind = exchange.kind()
        self._judge(exchange, kind)
        self._record(exchange, kind, *exchange.slowest(self._idle_since))
        self._idle_since = max([frame.ended for frame in answers.values()])

    def _judge(self, exchange: Exchange, kind: RoundKind) -> None:
        if self._open_broadcast and kind != "barrier":
            # Without its barrier, it was a round in which the workers' arrays were empty.
            self.note(rounds.different_lengths(self._open_broadcast))
        self._open_broadcast = (
            exchange if kind == "broadcast" and not exchange.is_layout() else None
        )
        if kind == "mismatch":
            self.note(rounds.different_lengths(exchange))
        elif len({frame.checksum for frame in exchange.answers.values()}) > 1:
            self.note(rounds.different_answers(exchange))
        if kind == "all-reduce" and self._looked_into < _ROUNDS_LOOKED_INTO:
            self._looked_into += 1
            for finding in rounds.swapped_values(exchange):
                self.note(finding)

    def _record(self, exchange: Exchange, kind: RoundKind, slowest: int, wait: float) -> None:
        self.shown.round_count += 1
        self._members[slowest].rounds_slowest += 1
        self._members[slowest].wait_caused += wait
        if self._allowance.rounds > 0:
            self._allowance.rounds -= len(self.workers)
            self.shown.rounds.append(exchange.as_round(kind, slowest, wait))
        else:
            self._last.append((exchange, kind, slowest, wait))

    def _give_up_rounds(self, worker: Worker, stream: FrameStream) -> None:
        sender, receiver = (worker.rank, 0) if stream is worker.sends else (0, worker.rank)
        self.note(
            Finding(
                RULES["allreduce.star"],
                stream.frames[1].began,
                [sender],
                "one frame from each rank in a round",
                f"rank {sender} is over {MOST_UNANSWERED} frames ahead of another rank",
                [frame_event(sender, receiver, stream.frames[index]) for index in (0, 1)],
                "the frames are not rounds",
                is_certain=False,
            )
        )
        self._is_rounds = False
        for it in endings.directions(self.workers):
            it.stream.frames.clear()

    def _judge_endings(self, now: float) -> None:
        sent = {it.rank: frame for it in self.workers if (frame := it.sends.next_frame)}
        answers = {it.rank: frame for it in self.workers if (frame := it.gets.next_frame)}
        last = Exchange(self.shown.round_count + 1, sent, answers)
        is_open = self._is_rounds and bool(sent or answers)
        misframed = endings.misframings(self.workers, last.number, is_amiss=bool(self._findings))
        for finding in misframed or endings.of_last_round(self.workers, last if is_open else None):
            self.note(finding)
        if self._open_broadcast and not is_open and any(it.has_ended for it in self.workers):
            self.note(rounds.different_lengths(self._open_broadcast))
        if is_open:
            self._record_unfinished(last, now, is_explained=bool(misframed))

    def _record_unfinished(self, last: Exchange, now: float, *, is_explained: bool) -> None:
        slowest, awaited = self._awaited(last)
        since = max(frame.ended for frame in [*last.sent.values(), *last.answers.values()])
        ends = [it.stream.ending for it in endings.directions(self.workers)]
        until = min((it.time for it in ends if it), default=now)
        self._record(last, "unfinished", slowest, 0.0 if is_explained else max(0.0, until - since))
        if not (is_explained or (any(ends) and self._findings)):
            where = f"round {last.number} on port {self.shown.port}"
            self.remarks.append(f"the capture ends during {where}, which waits for {awaited}")

    def _awaited(self, last: Exchange) -> tuple[int, str]:
        """The rank to charge with an unfinished round's wait, and what it waits for in words."""
        is_joining = last.number == 1 and not last.answers
        silent = [it.rank for it in self.workers if it.rank not in last.sent]
        writing = [it.rank for it in self.workers if not it.sends.frames]
        if is_joining and (absent := self._absent()):
            return 0, f"{_ranks(absent)} to join"
        if silent:
            return silent[0], _ranks(silent)
        or_join = "; rank 0 may be waiting for a higher rank to join" * is_joining
        if writing:
            # A large frame stalls in the same way when nobody reads it.
            slowest = writing[0] if len(writing) < len(self.workers) else 0
            return slowest, f"rank 0 to read, or {_ranks(writing)} to write, the rest{or_join}"
        return 0, f"the answer of rank 0{or_join}"

    def _absent(self) -> list[int]:
        return [rank for rank in range(max(self._members)) if rank not in self._members]

    def _describe_members(self) -> None:
        for it in endings.directions(self.workers):
            member = self._members[it.sender]
            if it.stream.ending and (member.left is None or it.stream.ending.time < member.left):
                member.left = it.stream.ending.time
        self.shown.members = [self._members[rank] for rank in sorted(self._members)]
        if absent := self._absent():
            self.remarks.append(
                f"no {_ranks(absent)} on port {self.shown.port}: it never joined, or its packets"
                " did not pass where the capture was taken"
            )


def _ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {first_few(ranks)}"
