"""Compares a wrong array with the right array, and with the other arrays of its case."""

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

_SAMPLE_SIZE = 512
_LEAST_DISTINCT = 3


@dataclass(frozen=True, eq=False)
class Comparison:
    """The facts that the causes in causes/sums.py and causes/values.py test."""

    arrays: Arrays
    # The world size, or 0 if it is not known.
    size: int = 0
    # `earlier` has the arrays of earlier calls and frames. `later` has the frames that the peers
    # wrote after the frames of the failed call.
    earlier: list[Bits] = field(default_factory=list)
    later: list[Bits] = field(default_factory=list)
    # The workers' ranks in the order in which their frames arrived, and in which they connected. An
    # order that is not known is empty.
    arrival: tuple[int, ...] = ()
    connect_order: tuple[int, ...] = ()
    # A shrunk example has the simplest values that fail, and on those many mistakes look alike.
    is_shrunk: bool = False

    @classmethod
    def of(cls, evidence: Evidence, arrays: Arrays) -> "Comparison":
        earlier = [array.start for array in map(array_of, evidence.calls[:-1]) if array]
        earlier += [
            sent.values for _, due in evidence.history[:-1] for sent in due.values() if sent
        ]
        start = evidence.calls[-1].time if evidence.calls else 0
        frames = [
            read for read in evidence.all(BytesRead) if read.meaning is None and read.time < start
        ]
        earlier += [Frame(read.data).values for read in frames]
        later = []
        for index, sent in evidence.due.items():
            if sent:
                written = evidence.peers[index].frames
                later += [frame.values for frame in written[written.index(sent) + 1 :]]
        times = sorted((sent.time, index + 1) for index, sent in evidence.due.items() if sent)
        waits = [wait.time for wait in evidence.all(Settled)]
        # The order of arrival is certain only if the case waited for the port between the frames.
        is_in_turn = all(
            any(before < wait < after for wait in waits)
            for (before, _), (after, _) in pairwise(times)
        )
        arrival = [rank for _, rank in times] if is_in_turn else []
        order = [index + 1 for index in evidence.peers]
        return cls(
            arrays,
            evidence.size,
            earlier,
            later,
            tuple(arrival),
            tuple(order),
            bool(evidence.violation.example),
        )

    @property
    def expected(self) -> Bits:
        return self.arrays.expected

    @property
    def seen(self) -> Bits:
        return self.arrays.seen

    @property
    def addends(self) -> tuple[Bits, ...]:
        return self.arrays.addends

    @property
    def inputs(self) -> tuple[Bits, ...]:
        """The arrays that the port was given: the terms of a sum, or the one array to pass on."""
        return self.addends or (self.expected,)

    @cached_property
    def wrong(self) -> Indices:
        """The indices at which the arrays differ, up to the shorter length.

        In the result of an all-reduce, any NaN equals any other NaN.
        """
        length = min(len(self.expected), len(self.seen))
        any_nan = bool(self.addends) or self.arrays.own is not None
        return differences(self.expected[:length], self.seen[:length], any_nan=any_nan)

    @cached_property
    def sample(self) -> Indices:
        """An evenly spread subset of `wrong`, limited to elements whose inputs are ordinary.

        Zeros, subnormals, infinities and NaNs give the same result under many different mistakes.
        """
        spread = self.wrong[:: max(1, len(self.wrong) // _SAMPLE_SIZE)]
        return spread[np.all([is_ordinary(values[spread]) for values in self.inputs], axis=0)]

    @cached_property
    def distinct(self) -> int:
        """How many different combinations of inputs the sampled elements have."""
        return len(set(zip(*(values[self.sample].tolist() for values in self.inputs), strict=True)))

    @property
    def is_conclusive(self) -> bool:
        """True if a wrong cause is unlikely to fit the sample by accident.

        That takes several distinct elements, or an element whose mantissas look random.
        """
        if self.is_shrunk or not self.distinct:
            return False
        if self.distinct >= _LEAST_DISTINCT:
            return True
        mantissas = [int(values[self.sample[0]]) & 0x7FFFFF for values in self.inputs]
        return all(3 <= mantissa.bit_count() <= 20 for mantissa in mantissas)

    def matches(self, candidate: Bits) -> bool:
        """True if the seen array equals `candidate` at the sampled indices.

        `candidate` may be shorter, but must cover several of those indices.
        """
        within = self.sample[self.sample < len(candidate)]
        is_enough = len(within) >= min(len(self.sample), _LEAST_DISTINCT)
        return is_enough and np.array_equal(candidate[within], self.seen[within])

    def numbers(self, values: Bits) -> NDArray[np.float64]:
        """Return the sampled elements of `values` as float64."""
        return floats(values[self.sample]).astype(np.float64)

    @cached_property
    def wrong_part(self) -> str:
        """A phrase for the wrong elements, such as "the last elements" or "large values".

        The phrase has no numbers, so that one mistake gets the same text at every length.
        """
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
    """Return a mask of the elements that are not zero, subnormal, infinite or NaN."""
    magnitude = values & np.uint32(MAGNITUDE)
    return (magnitude >= SMALLEST_NORMAL) & (magnitude < INFINITY)
