"""Tests the causes that follow from wrong bytes or values alone. Mutants test the other causes."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.diagnosis.cause import Causes
from conformance.diagnosis.causes import (
    adapter,
    calls,
    circumstances,
    encodings,
    failures,
    joining,
    stream,
    sums,
    timers,
    values,
)
from conformance.diagnosis.comparison import Comparison
from conformance.diagnosis.diagnose import compare
from conformance.implementations.mutants.registry import all_mutants
from conformance.model.violation import Arrays, Stream
from conformance.spec.arrays import LARGEST, bits, floats, noise, patterns
from conformance.spec.oracle import frame, rank_order_sum, u32
from tests.suite.test_adapter_mistakes import MISTAKES
from tests.suite.test_diagnosis import FULL_BUFFER_CAUSE

SENT, OLD, NEXT = (noise(200, seed) for seed in (10, 11, 12))
INPUTS = tuple(noise(200, seed) for seed in range(5))
MANY = tuple(noise(40, seed) for seed in range(40))
NUMBERS = [floats(values) for values in INPUTS]
MAGNITUDES = bits(np.logspace(-20, 20, 200))
EXTREMES = (patterns([LARGEST, 0x7FC00000]), patterns([LARGEST, 0x3F800000]))
THREE = noise(3, seed=1)
PAYLOAD = frame(THREE)[4:]


def text_of(diagnosis):
    return diagnosis and diagnosis.text


def cause_of_transfer(seen, sent=SENT, **facts):
    return text_of(compare(Comparison(Arrays(sent, seen), **facts)))


def cause_of_sum(seen, inputs=INPUTS, **facts):
    return text_of(
        compare(Comparison(Arrays(rank_order_sum(inputs), seen, inputs), len(inputs), **facts))
    )


def cause_of_frame(received, sent=THREE):
    return text_of(encodings.WRITTEN.only(Stream("peer", frame(sent), received)))


def cause_of_rank(received, rank=2):
    return text_of(encodings.ANNOUNCED.only(Stream("peer", u32(rank), received)))


def summed(*order):
    return rank_order_sum([INPUTS[rank] for rank in order])


def spliced(values, start, replacement):
    return np.concatenate([values[:start], replacement, values[start + len(replacement) :]])


def kahan():
    total, lost = NUMBERS[0], np.float32(0)
    for numbers in NUMBERS[1:]:
        term = numbers - lost
        total, lost = total + term, (total + term - total) - term
    return bits(total)


def towards_zero():
    exact = NUMBERS[0].astype(np.float64) + NUMBERS[1]
    return bits((exact.view(np.uint64) >> np.uint64(29) << np.uint64(29)).view(np.float64))


def grouped():
    subtotals = [rank_order_sum(MANY[start : start + 16]) for start in (1, 17, 33)]
    return rank_order_sum([MANY[0], *subtotals])


def with_count(header):
    return lambda: cause_of_frame(header + PAYLOAD)


TOTAL = summed(0, 1, 2, 3, 4)
# Each cause's text maps to a function that diagnoses an example of that mistake.
EXAMPLES = {
    "the rank is written in 8 bytes": lambda: cause_of_rank(u32(2) + bytes(4)),
    "the rank is written in 8 big-endian bytes": lambda: cause_of_rank(bytes(7) + b"\2"),
    "the rank is written in 2 bytes": lambda: cause_of_rank(b"\2\0"),
    "the rank is written in 1 byte": lambda: cause_of_rank(b"\2"),
    "the rank is written as a float": lambda: cause_of_rank(bytes.fromhex("00000040")),
    "the rank is written as text": lambda: cause_of_rank(b"2\n"),
    "the rank is one too high": lambda: cause_of_rank(u32(3)),
    "the rank is cut to 16 bits": lambda: cause_of_rank(u32(0x0203), rank=0x010203),
    "the count is written in 8 big-endian bytes": with_count(bytes(7) + b"\3"),
    "the count is written in 2 bytes": with_count(b"\3\0"),
    "the count is written in 1 byte": with_count(b"\3"),
    "the count is written as a float": with_count(bytes.fromhex("00004040")),
    "the count is written as text": with_count(b"3\n"),
    "the count is one too high": with_count(u32(4)),
    "the count is one too low": with_count(u32(2)),
    "the count is in bytes, its own four included": with_count(u32(16)),
    "the count is missing": with_count(b""),
    "the count is cut to 8 bits": lambda: cause_of_frame(
        u32(2) + frame(noise(258, 1))[4:], noise(258, 1)
    ),
    "other bytes are written in front of a frame": with_count(b"MAGIC" + u32(3)),
    "other bytes are written between the count and the values": with_count(u32(3) + b"CRC!"),
    "the values are written as float16": lambda: cause_of_frame(
        u32(3) + floats(THREE).astype("<f2").tobytes()
    ),
    "a frame is skipped": lambda: cause_of_transfer(NEXT, later=[NEXT]),
    "the array lacks the frame's last elements": lambda: cause_of_transfer(SENT[:128]),
    "the bytes of each value are in another order": lambda: cause_of_transfer(
        SENT << 16 | SENT >> 16
    ),
    "the values lose precision": lambda: cause_of_transfer(
        bits([float(f"{value:g}") for value in floats(SENT)])
    ),
    "the values lose or change their sign": lambda: cause_of_transfer(bits(abs(floats(SENT)))),
    "large values are clipped": lambda: cause_of_transfer(bits(floats(SENT).clip(-100, 100))),
    "the last elements are replaced by zeros": lambda: cause_of_transfer(
        spliced(SENT, 192, 0 * SENT[:8])
    ),
    "small values are replaced by zeros": lambda: cause_of_transfer(
        spliced(MAGNITUDES, 0, 0 * SENT[:50]), MAGNITUDES
    ),
    "the elements are in reverse order": lambda: cause_of_transfer(SENT[::-1]),
    "some elements are copied from the wrong offset": lambda: cause_of_transfer(
        spliced(SENT, 64, SENT[16:80])
    ),
    "the first elements are left over from an earlier call": lambda: cause_of_transfer(
        spliced(SENT, 0, OLD[:8]), earlier=[OLD]
    ),
    "divided by the number of workers": lambda: cause_of_sum(bits(floats(TOTAL) / 4)),
    "the coordinator sends its own values instead of the sum": lambda: cause_of_sum(INPUTS[0]),
    "the last rank was left out": lambda: cause_of_sum(summed(0, 1, 2, 3)),
    "rank 2 was left out of some elements": lambda: cause_of_sum(
        spliced(TOTAL, 9, summed(0, 1, 3, 4)[9:10])
    ),
    "the ranks above 2 were left out": lambda: cause_of_sum(summed(0, 1, 2)),
    "one rank's values were added in place of another's": lambda: cause_of_sum(
        summed(0, 1, 2, 1, 4)
    ),
    "each worker's values are added to the coordinator's alone, not to the running sum": lambda: (
        cause_of_sum(summed(0, 4))
    ),
    "the workers' values are subtracted": lambda: cause_of_sum(bits(NUMBERS[0] - sum(NUMBERS[1:]))),
    "the largest value is taken instead of the sum": lambda: cause_of_sum(
        bits(np.max(NUMBERS, axis=0))
    ),
    "infinities or NaNs are left out of the sum": lambda: cause_of_sum(
        patterns([0x7F800000, 0x3F800000]), EXTREMES
    ),
    "a sum that overflows stays finite": lambda: cause_of_sum(
        patterns([LARGEST, 0x7FC00000]), EXTREMES
    ),
    "summed with Kahan compensation": lambda: cause_of_sum(kahan()),
    "sums are rounded towards zero": lambda: cause_of_sum(towards_zero(), INPUTS[:2]),
    "summed in groups of 16, whose subtotals are then added": lambda: cause_of_sum(grouped(), MANY),
    "the workers are added in reverse order": lambda: cause_of_sum(
        summed(0, 4, 3, 2, 1), arrival=(1, 2, 3, 4)
    ),
    "not summed in rank order": lambda: cause_of_sum(summed(0, 4, 3, 2, 1)),
    "not summed in float32 in rank order": lambda: cause_of_sum(rank_order_sum(MANY[::-1]), MANY),
}


@pytest.mark.parametrize("cause", EXAMPLES)
def test_the_evidence_of_a_cause_gives_that_cause(cause):
    assert EXAMPLES[cause]() == cause


def test_each_cause_has_a_mutant_or_a_test():
    shown = [
        *EXAMPLES,
        FULL_BUFFER_CAUSE,
        *(mutant.cause or "" for mutant in all_mutants().values()),
    ]
    shown += [cause for _, cause in MISTAKES.values()]
    modules = (
        adapter,
        calls,
        circumstances,
        encodings,
        failures,
        joining,
        stream,
        sums,
        timers,
        values,
    )
    lists = [
        member
        for module in modules
        for member in vars(module).values()
        if isinstance(member, Causes)
    ]

    def is_shown(text):
        pattern = ".*".join(map(re.escape, re.split(r"\{\w+\}", text)))
        return any(re.fullmatch(pattern, example) for example in shown)

    assert {cause.text for causes in lists for cause in causes if not is_shown(cause.text)} == set()


@settings(database=None, deadline=None, derandomize=True)
@given(seed=st.integers(100, 2**32), length=st.integers(1, 200), size=st.integers(2, 5))
def test_garbage_gets_no_cause(seed, length, size):
    garbage, inputs = noise(length, seed), tuple(values[:length] for values in INPUTS[:size])
    assert cause_of_sum(garbage, inputs, earlier=[OLD]) is None
    assert cause_of_transfer(garbage, inputs[0], earlier=[OLD], later=[NEXT]) is None
    assert cause_of_frame(frame(garbage)[::-1], inputs[0]) is None


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ({"arrival": (3, 1, 4, 2)}, "summed in arrival order"),
        (
            {"arrival": (1, 2, 3, 4), "connect_order": (3, 1, 4, 2)},
            "summed in the order of connecting",
        ),
        ({"arrival": (3, 1, 4, 2), "connect_order": (3, 1, 4, 2)}, "not summed in rank order"),
        ({"connect_order": (3, 1, 4, 2)}, "not summed in rank order"),
    ],
)
def test_an_order_is_named_only_if_the_case_controlled_it_and_no_other_fits(facts, cause):
    assert cause_of_sum(summed(0, 3, 1, 4, 2), **facts) == cause


def test_evidence_that_fits_two_causes_gives_neither():
    assert cause_of_sum(INPUTS[1], INPUTS[:2]) is None
    assert cause_of_rank(bytes(4), rank=0x10000) is None


def test_simple_values_are_no_evidence():
    def uniform(value):
        return bits([value] * 100)

    assert cause_of_sum(bits([1]), (bits([1e8]), bits([1]), bits([-1e8]))) is None
    assert cause_of_sum(uniform(1 + 2**-23), (uniform(1), uniform(2**-24), uniform(2**-24))) is None
    assert cause_of_transfer(uniform(1), uniform(2)) is None


def test_one_flipped_bit_gets_no_cause():
    assert cause_of_sum(spliced(TOTAL, 17, TOTAL[17:18] ^ np.uint32(1 << 12))) is None
