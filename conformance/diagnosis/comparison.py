"""A wrong array beside the right one, and beside the other arrays of its case."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from conformance.diagnosis.evidence import Evidence, array_of
from conformance.model.events import BytesRead, Settled
from conformance.model.violation import Arrays
from conformance.spec.arrays import INFINITY, MAGNITUDE, SMALLEST_NORMAL, Bits, differences, floats
from conformance.spec.decoder import Frame

Indices = NDArray[np.intp]

_SAMPLE = 512
_LEAST_DISTINCT = 3


@dataclass(frozen=True, eq=False)
class Comparison:
    arrays: Arrays
    size: int = 0
    # The arrays of earlier calls and frames, and of later frames from the same peer.
    earlier: list[Bits] = field(default_factory=list)
    later: list[Bits] = field(default_factory=list)
    # Worker ranks, where the case controlled their order.
    arrival: tuple[int, ...] = ()
    connect_order: tuple[int, ...] = ()
    # Shrinking seeks the simplest values, on which many mistakes look alike.
    is_shrunk: bool = False

    @classmethod
    def of(cls, e: Evidence, arrays: Arrays) -> "Comparison":
        earlier = [it.start for it in map(array_of, e.calls[:-1]) if it]
        earlier += [it.values for _, due in e.history[:-1] for it in due.values() if it]
        start = e.calls[-1].time if e.calls else 0
        frames = [it for it in e.all(BytesRead) if it.meaning is None and it.time < start]
        earlier += [Frame(it.data).values for it in frames]
        later = []
        for index, sent in e.due.items():
            if sent:
                written = e.peers[index].frames
                later += [frame.values for frame in written[written.index(sent) + 1 :]]
        times = sorted((sent.time, index + 1) for index, sent in e.due.items() if sent)
        waits = [it.time for it in e.all(Settled)]
        # The order of arrival is certain only if the case waited for the port between the frames.
        is_in_turn = all(
            any(before < wait < after for wait in waits)
            for (before, _), (after, _) in pairwise(times)
        )
        arrival = [rank for _, rank in times] if is_in_turn else []
        order = [index + 1 for index in e.peers]
        return cls(
            arrays, e.size, earlier, later, tuple(arrival), tuple(order), bool(e.violation.example)
        )

    @property
    def expected(self) -> Bits:
        return self.arrays.expected

    @property
    def seen(self) -> Bits:
        return self.arrays.seen

    @property
    def inputs(self) -> tuple[Bits, ...]:
        """What the port was given: the terms of a sum, or the array to pass on."""
        return self.arrays.addends or (self.expected,)

    @cached_property
    def wrong(self) -> Indices:
        """Where the arrays differ, as far as both go. In a sum, any NaN is right."""
        length = min(len(self.expected), len(self.seen))
        any_nan = bool(self.arrays.addends) or self.arrays.own is not None
        return differences(self.expected[:length], self.seen[:length], any_nan=any_nan)

    @cached_property
    def sample(self) -> Indices:
        """Wrong elements that tell mistakes apart. Zeros and infinities absorb, so they do not."""
        spread = self.wrong[:: max(1, len(self.wrong) // _SAMPLE)]
        return spread[np.all([is_ordinary(values[spread]) for values in self.inputs], axis=0)]

    @cached_property
    def distinct(self) -> int:
        """How many different elements are in the sample. A repeat tells nothing new."""
        return len(set(zip(*(values[self.sample].tolist() for values in self.inputs), strict=True)))

    @property
    def is_telling(self) -> bool:
        """Whether a match is no accident: several elements, or one that is full of random bits."""
        if self.is_shrunk or not self.distinct:
            return False
        if self.distinct >= _LEAST_DISTINCT:
            return True
        mantissas = [int(values[self.sample[0]]) & 0x7FFFFF for values in self.inputs]
        return all(3 <= mantissa.bit_count() <= 20 for mantissa in mantissas)

    def matches(self, candidate: Bits) -> bool:
        """Whether the sampled wrong elements are this array's, as far as it goes."""
        within = self.sample[self.sample < len(candidate)]
        is_enough = len(within) >= min(len(self.sample), _LEAST_DISTINCT)
        return is_enough and np.array_equal(candidate[within], self.seen[within])

    def numbers(self, values: Bits) -> NDArray[np.float64]:
        return floats(values[self.sample]).astype(np.float64)

    @cached_property
    def which(self) -> str:
        """The wrong elements, in words that stay the same from one length to the next."""
        sizes = self.inputs[-1] & np.uint32(MAGNITUDE)
        right = np.delete(sizes, self.wrong)
        if self.distinct > 8 and len(right) > 8:
            low, high = np.percentile(sizes[self.wrong], [10, 90])
            if high < np.percentile(right, 10) or low > np.percentile(right, 90):
                return "small values" if high < np.median(right) else "large values"
        first, last, length = int(self.wrong[0]), int(self.wrong[-1]), len(self.seen)
        if len(self.wrong) > 0.9 * (last - first) and last == length - 1:
            return "the last elements" if first else "the elements"
        return "the first elements" if len(self.wrong) == last + 1 else "some elements"


def is_ordinary(values: Bits) -> NDArray[np.bool_]:
    magnitude = values & np.uint32(MAGNITUDE)
    return (magnitude >= SMALLEST_NORMAL) & (magnitude < INFINITY)
