"""The rounds that a program does, as learnt from a plain run."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from conformance.model.errors import NoVerdictError
from conformance.reports.capture import count_of, first_few
from conformance.spec.arrays import Bits

LONGEST_ROUND = 2**23
# A script ends at the first of these. A program may well train for hours.
MOST_ROUNDS = 1000
MOST_SECONDS = 3
_MOST_ELEMENTS = 2**24
# One plain run goes on beyond its script for up to this many timeouts, to see the program end.
FOLLOWED_TIMEOUTS = 2
# Every other scene starts the program anew, and most play no further than this.
REACH = 8
_LEAST_PATIENCE = 0.05

SLOW_HINT = "if it is only slow, give a longer --timeout"
DECODE_HINT = (
    "probe plays only all-reduce rounds; for anything else, capture a real run and give it to"
    " `tcpreduce-conformance decode`"
)


@dataclass
class Script:
    # In each round: what each worker sends, in rank order, and what all of them get.
    rounds: list[Sequence[Bits]] = field(default_factory=list)
    results: list[Bits] = field(default_factory=list)
    # Whether the program was seen to end; and if it did so by itself, not because its peers left.
    has_ended: bool = False
    is_whole: bool = False
    # Whether it stops unless the results are its own coordinator's.
    checks_sums: bool = False
    # Whether the workers of a real world ended well when their coordinator left between rounds.
    ends_by_closing: bool = False
    # The round that scenes work on, if not the usual one.
    focus: int | None = None
    # The seconds that each round took.
    seconds: list[float] = field(default_factory=list, repr=False)
    # These also count the rounds that were played once the script was full.
    played: int = 0
    _duration: float = field(default=0.0, repr=False)
    _elements: int = field(default=0, repr=False)

    def add(self, frames: Sequence[Bits], result: Bits, seconds: float) -> None:
        if not self.is_full:
            self.rounds.append(frames)
            self.results.append(result)
            self.seconds.append(seconds)
        self._elements += sum(map(len, frames))
        self._duration += seconds if self.played else 0
        self.played += 1

    def is_long_enough(self, timeout: float) -> bool:
        """Whether a plain run has gone on for so long that probe leaves it."""
        return self.is_full and self._duration >= FOLLOWED_TIMEOUTS * timeout

    def __len__(self) -> int:
        return len(self.rounds)

    def frame(self, index: int) -> Bits:
        """Return what the first worker sends in this round."""
        return self.rounds[index][0]

    @property
    def world_size(self) -> int:
        return len(self.rounds[0]) + 1

    @property
    def is_full(self) -> bool:
        if len(self) < 2:
            return False
        is_late = len(self) >= REACH and self._duration > MOST_SECONDS
        return is_late or len(self) >= MOST_ROUNDS or self._elements > _MOST_ELEMENTS

    @property
    def filled(self) -> list[int]:
        """The indices of the rounds that have elements."""
        return [index for index, result in enumerate(self.results) if len(result)]

    @property
    def first(self) -> int:
        """The index of the first round that has elements, if one has."""
        return next(iter(self.filled), 0) if self.focus is None else self.focus

    @property
    def longest(self) -> int:
        """The index of the early round that has the most room for a test of the sum."""
        if self.focus is not None:
            return self.focus
        return max(self.filled[:REACH], key=lambda index: len(self.results[index]), default=0)

    def later(self) -> "Script | None":
        """With the last round within reach in focus, for faults that a first round hides."""
        early = self.filled[:REACH]
        return replace(self, focus=early[-1]) if early[1:] else None

    def patience(self, index: int) -> float:
        """Return how long the program may sleep by itself before it reads in this round."""
        return _LEAST_PATIENCE + 2 * self.seconds[index]

    def __str__(self) -> str:
        lengths = list(dict.fromkeys(f"{len(result):,}" for result in self.results))
        named, count = first_few(lengths, 4), count_of(self.played, "round")
        return f"{count} of length {named}{'' if self.has_ended else ', and more'}"


class BeyondRoundsError(NoVerdictError):
    """The frames were not all rounds, so no scene can be played."""


def beyond_rounds(what: str, log: str, other_hint: str = "") -> NoVerdictError:
    cause = f"the program does more than all-reduce rounds, it seems: {what}"
    return BeyondRoundsError(cause, "; ".join(filter(None, [DECODE_HINT, other_hint])), log)
