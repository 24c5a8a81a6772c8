"""The script: a record of the rounds that a program did in a plain run."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from conformance.model.errors import NoVerdictError
from conformance.reports.capture import count_of, first_few
from conformance.spec.arrays import Bits

LONGEST_ROUND = 2**23
# A script is full at the first of these three limits, since a program may train for hours.
MOST_ROUNDS = 1000
MOST_SECONDS = 3
_MOST_ELEMENTS = 2**24
# Once its script is full, one plain run continues in the hope of seeing the program end. It stops
# when its rounds have taken this many times the timeout.
FOLLOWED_TIMEOUTS = 2
# Each scene restarts the program, so most scenes stay within this many non-empty rounds.
EARLY_ROUNDS = 8
_LEAST_PATIENCE = 0.05

SLOW_HINT = "if it is only slow, give a longer --timeout"
DECODE_HINT = (
    "probe plays only all-reduce rounds; for anything else, capture a real run and give it to"
    " `tcpreduce-conformance decode`"
)


@dataclass
class Script:
    # For each round: the workers' frames in rank order, and the result that all of them got.
    rounds: list[Sequence[Bits]] = field(default_factory=list)
    results: list[Bits] = field(default_factory=list)
    # Whether the program was seen to end, and whether it ended without its peers leaving first.
    has_ended: bool = False
    ends_by_itself: bool = False
    # Whether the worker stops unless it gets the sums that its real coordinator would send.
    checks_sums: bool = False
    # Whether the workers of a real world exited with status 0 when their coordinator left.
    ends_by_closing: bool = False
    # If set, the round that scenes test, in place of the default `first` and `longest`.
    focus: int | None = None
    # The seconds that each round took.
    seconds: list[float] = field(default_factory=list, repr=False)
    # These three totals include the rounds that were played after the script was full.
    played: int = 0
    _duration: float = field(default=0.0, repr=False)
    _elements: int = field(default=0, repr=False)

    def add(self, frames: Sequence[Bits], result: Bits, seconds: float) -> None:
        if not self.is_full:
            self.rounds.append(frames)
            self.results.append(result)
            self.seconds.append(seconds)
        self._elements += sum(map(len, frames))
        # The first round is left out, since it may include the program's start-up.
        self._duration += seconds if self.played else 0
        self.played += 1

    def is_long_enough(self, timeout: float) -> bool:
        """True if the plain run should stop although the program has not ended."""
        return self.is_full and self._duration >= FOLLOWED_TIMEOUTS * timeout

    def __len__(self) -> int:
        return len(self.rounds)

    def frame(self, index: int) -> Bits:
        """Return the frame that rank 1 sent in round `index`."""
        return self.rounds[index][0]

    @property
    def world_size(self) -> int:
        return len(self.rounds[0]) + 1

    @property
    def is_full(self) -> bool:
        if len(self) < 2:
            return False
        is_late = len(self) >= EARLY_ROUNDS and self._duration > MOST_SECONDS
        return is_late or len(self) >= MOST_ROUNDS or self._elements > _MOST_ELEMENTS

    @property
    def filled(self) -> list[int]:
        """The indices of the non-empty rounds."""
        return [index for index, result in enumerate(self.results) if len(result)]

    @property
    def first(self) -> int:
        """The index of the round for tests of bad input: `focus` or the first non-empty one."""
        return next(iter(self.filled), 0) if self.focus is None else self.focus

    @property
    def longest(self) -> int:
        """The index of the round for tests of sums and splits: `focus` or the longest early one."""
        if self.focus is not None:
            return self.focus
        return max(
            self.filled[:EARLY_ROUNDS], key=lambda index: len(self.results[index]), default=0
        )

    def later(self) -> "Script | None":
        """Return a copy focused on the last early round, or None if only one round has values.

        Some faults do not show in a program's first round.
        """
        early = self.filled[:EARLY_ROUNDS]
        return replace(self, focus=early[-1]) if early[1:] else None

    def patience(self, index: int) -> float:
        """Return how long to allow the program for reading its input in round `index`.

        The program may first sleep or compute for as long as that round took in the plain run.
        """
        return _LEAST_PATIENCE + 2 * self.seconds[index]

    def __str__(self) -> str:
        lengths = list(dict.fromkeys(f"{len(result):,}" for result in self.results))
        named, count = first_few(lengths, 4), count_of(self.played, "round")
        return f"{count} of length {named}{'' if self.has_ended else ', and more'}"


class BeyondRoundsError(NoVerdictError):
    """The program sends or expects frames outside all-reduce rounds, so no scene can be played."""


def beyond_rounds(what: str, log: str, other_hint: str = "") -> NoVerdictError:
    cause = f"the program seems to do more than all-reduce rounds: {what}"
    return BeyondRoundsError(cause, "; ".join(filter(None, [DECODE_HINT, other_hint])), log)
