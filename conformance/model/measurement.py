"""The timing of one implementation, world size and length."""

import statistics
from dataclasses import dataclass


@dataclass(frozen=True)
class Measurement:
    implementation: str
    ranks: int
    count: int
    # One for each turn: the slowest rank's time for one all-reduce.
    microseconds: list[float]
    wrong: int | None
    checksum_ok: bool

    @property
    def size(self) -> int:
        return 4 * self.count

    @property
    def time(self) -> float:
        return statistics.median(self.microseconds)

    @property
    def algbw(self) -> float:
        return self.size / self.time / 1000

    @property
    def busbw(self) -> float:
        return self.algbw * 2 * (self.ranks - 1) / self.ranks

    @property
    def is_right(self) -> bool:
        return self.checksum_ok and not self.wrong
