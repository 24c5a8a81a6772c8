"""Times the all-reduces of several implementations, called the *contenders*.

A *turn* is one timed batch of rounds. The contenders take turns in rotation, so that a change in
the machine's load affects them all alike.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from conformance.harness.process_world import ProcessWorld
from conformance.harness.world import World
from conformance.model.errors import NoVerdictError
from conformance.model.implementation import Implementation
from conformance.model.measurement import Measurement
from conformance.model.violation import ViolationError
from conformance.spec.arrays import Bits, bits
from conformance.system.exits import await_exits

# In the last round of a `bench` request, element i is i % PERIOD + rank.
PERIOD = 251
_MOST_CHECKED_ELEMENTS = 2**20
_MOST_ROUNDS = 20_000
_TRIAL_ROUNDS = 10


@dataclass(frozen=True)
class Sample:
    """One rank's answer to a `bench` request."""

    nanoseconds: int
    checksum: int


class Contender(Protocol):
    """A world of one implementation, whose ranks are ready to be timed."""

    name: str

    def bench(self, count: int, rounds: int) -> list[Sample]: ...
    def wrong_elements(self, count: int) -> int | None: ...


def expected_checksum(count: int, ranks: int) -> int:
    periods, rest = divmod(count, PERIOD)
    pattern = periods * sum(range(PERIOD)) + sum(range(rest))
    return ranks * pattern + count * sum(range(ranks))


def measure(
    contenders: Sequence[Contender], ranks: int, count: int, turns: int, turn_seconds: float
) -> list[Measurement]:
    def timed(contender: Contender, rounds: int) -> float:
        """Return the seconds per round at the slowest rank, and note a wrong checksum."""
        samples = contender.bench(count, rounds)
        if any(sample.checksum != expected_checksum(count, ranks) for sample in samples):
            with_wrong_checksum.add(contender.name)
        return max(1, *(sample.nanoseconds for sample in samples)) / rounds / 1e9

    def rounds_to_fill_a_turn(contender: Contender) -> int:
        seconds = timed(contender, 1)
        if seconds * _TRIAL_ROUNDS < turn_seconds:
            seconds = timed(contender, _TRIAL_ROUNDS)
        return min(max(2, round(turn_seconds / seconds)), _MOST_ROUNDS)

    with_wrong_checksum: set[str] = set()
    rounds = {contender.name: rounds_to_fill_a_turn(contender) for contender in contenders}
    times: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    for _ in range(turns):
        for contender in contenders:
            times[contender.name].append(1e6 * timed(contender, rounds[contender.name]))
    return [
        Measurement(
            contender.name,
            ranks,
            count,
            times[contender.name],
            contender.wrong_elements(count),
            contender.name not in with_wrong_checksum,
        )
        for contender in contenders
    ]


class AdapterContender:
    def __init__(self, name: str, processes: ProcessWorld) -> None:
        self.name = name
        self._processes = processes

    def bench(self, count: int, rounds: int) -> list[Sample]:
        ranks = self._processes.ranks
        self._processes.world.loop.allow_for(count * len(ranks))
        with _naming_failures(self.name):
            calls = [rank.request("bench", count, rounds) for rank in ranks]
            self._processes.expect_all_ok(calls)
            replies = [call.expect_ok() for call in calls]
        try:
            return [Sample(*map(int, reply.text.split(" "))) for reply in replies]
        except (TypeError, ValueError):
            cause = f"{self.name} answered `bench` with `{replies[0]}`"
            raise NoVerdictError(cause, "the reply is `@ok NANOSECONDS SUM`") from None

    def wrong_elements(self, count: int) -> int:
        """Run one more round, and count the wrong elements in all ranks' results.

        The inputs are small whole numbers, whose sum is exact in any order.
        """
        pattern = np.arange(min(count, _MOST_CHECKED_ELEMENTS)) % PERIOD
        size = len(self._processes.ranks)
        total = bits(size * pattern + sum(range(size)))

        def wrong(result: Bits) -> int:
            return int(np.sum(result != total)) if len(result) == len(total) else len(total)

        with _naming_failures(self.name):
            calls = self._processes.start_allreduce([bits(pattern + rank) for rank in range(size)])
            self._processes.expect_all_ok(calls)
            return sum(wrong(call.values()) for call in calls)


@contextmanager
def joined(implementation: Implementation, ranks: int, timeout: float) -> Iterator[Contender]:
    with World(implementation, "world", timeout) as world:
        with _naming_failures(implementation.name):
            processes = ProcessWorld.of(world, ranks)
        yield AdapterContender(implementation.name, processes)
    # Adapters that are still exiting would disturb the next measurement.
    await_exits()


@contextmanager
def _naming_failures(name: str) -> Iterator[None]:
    """Turn a violation into an error that says which contender cannot be timed."""
    try:
        yield
    except ViolationError as error:
        hint = "use `tcpreduce-conformance run` to find out what is wrong"
        if error.violation.kind == "unsupported":
            hint = "its adapter must support the `bench` request"
        raise NoVerdictError(f"cannot time {name}: {error}", hint) from None
