"""Classifies the frames of one round, and finds who was slowest and what went wrong."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from conformance.diagnosis.causes.bursts import SWAPPED_VALUES, looks_swapped
from conformance.model.capture import Round, RoundKind, Transfer
from conformance.model.events import Event
from conformance.spec.rules import RULES
from conformance.tools.decode.findings import Finding, frame_event
from conformance.tools.decode.streams import CapturedFrame

# With one worker, a round waited for that worker if the coordinator's delay was under this share of
# the worker's.
_PROMPT_SHARE = 0.1


class Exchange(NamedTuple):
    """The frames of one round in each direction, keyed by the worker's rank."""

    number: int
    sent: dict[int, CapturedFrame]
    answers: dict[int, CapturedFrame]

    def kind(self) -> RoundKind:
        asked = {frame.length for frame in self.sent.values()}
        answered = {frame.length for frame in self.answers.values()}
        if len(asked | answered) == 1:
            return "barrier" if 0 in asked else "all-reduce"
        # A broadcast or a `check_layout` starts with an empty frame from each worker.
        return "broadcast" if asked == {0} and len(answered) == 1 else "mismatch"

    def is_layout(self) -> bool:
        """True if this broadcast starts a `check_layout`, which needs no barrier after it."""
        return all(frame.start.startswith(b"layout\n", 4) for frame in self.answers.values())

    def slowest(self, since: float) -> tuple[int, float]:
        """Return the rank that the others waited for, and the seconds that they waited.

        `since` is when the previous round ended.
        """
        starts = sorted([(frame.began, rank) for rank, frame in self.sent.items()])
        all_in = max([frame.ended for frame in self.sent.values()])
        delay = max(0.0, min([frame.began for frame in self.answers.values()]) - all_in)
        last, rank = starts[-1]
        if len(starts) > 1:
            lateness = last - starts[0][0]
            return (rank, lateness) if lateness > delay else (0, delay)
        # The wire does not show when rank 0 became ready, so this is an upper bound.
        return (rank, last - since) if delay < _PROMPT_SHARE * (last - since) else (0, delay)

    def is_agreement(self) -> bool:
        """True if these answers end a `check_layout` in agreement.

        Release 0.2.0 sends an empty frame in place of "ok".
        """
        return all(frame.start[4:] in (b"", b"ok\0\0") for frame in self.answers.values())

    def overtaken_rank(self) -> int | None:
        """Return a worker whose frame began after an answer was complete, which no round allows."""
        answered = min([frame.ended for frame in self.answers.values()])
        for rank, frame in self.sent.items():
            if frame.began > answered:
                return rank
        return None

    def usual_length(self) -> int:
        """Return the commonest length of the answers, or of the workers' frames if none came."""
        lengths = Counter(frame.length for frame in (self.answers or self.sent).values())
        return lengths.most_common(1)[0][0] if lengths else 0

    def as_round(self, kind: RoundKind, slowest: int, wait: float) -> Round:
        frames = [*self.sent.values(), *self.answers.values()]
        start, end = min(frame.began for frame in frames), max(frame.ended for frame in frames)
        sent, answers = (
            {rank: Transfer(frame.length, frame.began, frame.ended) for rank, frame in side.items()}
            for side in (self.sent, self.answers)
        )
        length = self.usual_length()
        return Round(self.number, kind, length, start, end, slowest, wait, sent, answers)

    def events(self) -> list[Event]:
        return [frame_event(rank, 0, frame) for rank, frame in self.sent.items()] + [
            frame_event(0, rank, frame) for rank, frame in self.answers.items()
        ]


def different_lengths(exchange: Exchange) -> Finding:
    lengths = Counter(frame.length for frame in exchange.sent.values())
    usual = exchange.usual_length()
    if lengths and usual not in lengths:
        usual = lengths.most_common(1)[0][0]
    is_among_workers = len(lengths) > 1
    side = exchange.sent if is_among_workers else exchange.answers
    odd = [rank for rank, frame in side.items() if frame.length != usual]
    others = [rank for rank, frame in (exchange.sent or side).items() if frame.length == usual]
    if is_among_workers:
        # Without a majority or an answer, any of the workers may have the wrong length.
        ranks = odd if len(others) > len(odd) or exchange.answers else sorted(side)
        did = f"rank {odd[0]} sent"
    else:
        ranks, did = [0], f"rank 0 answered rank {odd[0]} with"
    frame = side[odd[0]]
    return Finding(
        RULES["mismatch.is-an-error"],
        frame.began,
        ranks,
        f"{usual:,} elements in each frame of round {exchange.number}, as rank {others[0]} has",
        f"{did} {frame.length:,} ({frame.start[:4].hex()})",
        exchange.events(),
        "the ranks disagree on the length of a round",
        is_certain=False,
    )


def different_answers(exchange: Exchange) -> Finding:
    (first, usual), *rest = exchange.answers.items()
    rank, frame = next((rank, frame) for rank, frame in rest if frame.checksum != usual.checksum)
    return Finding(
        RULES["allreduce.star"],
        frame.began,
        [0],
        f"the same answer to every worker in round {exchange.number}",
        f"rank 0 sent other values to rank {rank} than to rank {first}",
        exchange.events(),
        "the workers do not get the same result",
        is_certain=False,
    )


def swapped_values(exchange: Exchange) -> Iterator[Finding]:
    frames = [(rank, 0, frame) for rank, frame in exchange.sent.items()]
    frames += [(0, rank, frame) for rank, frame in exchange.answers.items()][:1]
    for sender, receiver, frame in frames:
        if looks_swapped(frame.first_values):
            yield Finding(
                RULES["frame.values-little-endian"],
                frame.began,
                [sender],
                f"little-endian values in round {exchange.number}",
                f"the values of rank {sender} are ordinary numbers only with their bytes reversed",
                [frame_event(sender, receiver, frame)],
                SWAPPED_VALUES.text,
                is_certain=False,
            )
