"""A benchmark's result for one implementation, world size and array length."""

import statistics
from dataclasses import dataclass


@dataclass(frozen=True)
class Measurement:
    implementation: str
    ranks: int
    count: int
    # Each turn of the benchmark gives one value: the slowest rank's time for one all-reduce.
    microseconds: list[float]
    # This counts the wrong elements of one sum. It is None if only the checksum could be checked.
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
        """The algorithm bandwidth in GB/s: the array's size over the time."""
        return self.size / self.time / 1000

    @property
    def busbw(self) -> float:
        """The bus bandwidth in GB/s, as NCCL's tests define it for an all-reduce."""
        return self.algbw * 2 * (self.ranks - 1) / self.ranks

    @property
    def is_right(self) -> bool:
        return self.checksum_ok and not self.wrong
