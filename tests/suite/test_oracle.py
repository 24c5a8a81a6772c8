"""Checks the oracle's bytes and sums, and the golden vectors, by independent means."""

import json
import struct
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.harness.generation import words
from conformance.spec import oracle
from conformance.spec.arrays import bits, from_word, noise, patterns, same, to_word, words_of
from tests.command import run_command

INFINITY, SIGN = 0x7F800000, 0x80000000


def exact_sum(first, second):
    """Add two float32 bit patterns as IEEE 754 does, using only integers. Return None for a NaN."""

    def value(word):
        exponent, mantissa = word >> 23 & 0xFF, word & 0x7FFFFF
        magnitude = (mantissa | 1 << 23) << (exponent - 1) if exponent else mantissa
        return -magnitude if word & SIGN else magnitude

    special = [word for word in (first, second) if word & INFINITY == INFINITY]
    if special:
        is_nan = any(word & 0x7FFFFF for word in special) or len(set(special)) == 2
        return None if is_nan else special[0]
    total = value(first) + value(second)
    if total == 0:
        return first & second & SIGN
    shift = max(0, abs(total).bit_length() - 24)
    magnitude = (shift << 23) + round(Fraction(abs(total), 1 << shift))
    return min(magnitude, INFINITY) | (SIGN if total < 0 else 0)


def exact_rank_order_sum(column):
    total = column[0]
    for word in column[1:]:
        total = exact_sum(0x7FC00000 if total is None else total, word)
    return total


@settings(database=None, deadline=None, max_examples=500)
@given(st.lists(words, min_size=2, max_size=5))
def test_the_sum_is_ieee_754_in_rank_order(column):
    total = exact_rank_order_sum(column)
    expected = patterns([0x7FC00000 if total is None else total])
    assert same(expected, oracle.rank_order_sum([patterns([word]) for word in column]))


def test_golden_bytes():
    assert oracle.u32(258).hex() == "02010000"
    assert oracle.frame(bits([])).hex() == "00000000"
    assert oracle.frame(bits([1, 2.5, -3])).hex() == "030000000000803f00002040000040c0"
    assert to_word(bits([1, -3])) == b"3f800000c0400000"
    assert from_word(b"3F800000c0400000").tolist() == [0x3F800000, 0xC0400000]


@pytest.mark.parametrize("word", [b"", b"3f80", b"3f80000g", b"--"])
def test_a_malformed_word_is_refused(word):
    with pytest.raises(ValueError, match=r"digit"):
        from_word(word)


def test_any_nan_equals_any_nan_and_nothing_else():
    assert same(patterns([0x7FC00000]), patterns([0xFF800001]))
    assert not same(patterns([0x7FC00000]), patterns([0xFF800001]), any_nan=False)
    assert not same(patterns([0x7FC00000]), patterns([INFINITY]))
    assert not same(patterns([0]), patterns([SIGN]))


def test_noise_tells_orders_of_summing_apart():
    inputs = [noise(200, seed) for seed in range(3)]
    assert (oracle.rank_order_sum(inputs) != oracle.rank_order_sum(inputs[::-1])).sum() > 20


def test_the_vectors_are_right_by_other_means(tmp_path):
    assert run_command(tmp_path, "vectors", "golden.json").status == 0
    vectors = json.loads((tmp_path / "golden.json").read_text())
    assert json.loads(run_command(tmp_path, "vectors").output) == vectors
    assert min(len(vectors[kind]) for kind in ("ranks", "frames", "sums")) > 5
    for entry in vectors["ranks"]:
        assert entry["bytes"] == struct.pack("<I", entry["rank"]).hex()
    for entry in vectors["frames"]:
        numbers = [len(entry["values"]), *(int(word, 16) for word in entry["values"])]
        assert entry["bytes"] == struct.pack(f"<{len(numbers)}I", *numbers).hex()
    for entry in vectors["sums"]:
        columns = zip(*entry["inputs"], strict=True)
        totals = [exact_rank_order_sum([int(word, 16) for word in column]) for column in columns]
        assert entry["sum"] == ["nan" if total is None else f"{total:08x}" for total in totals]


@pytest.mark.parametrize("length", [2**13, 2**13 + 1, 3 * 2**13 - 1])
def test_a_long_array_is_spelt_like_a_short_one(length):
    values = noise(length, seed=1) * np.uint32(0x9E3779B1)
    word = "".join(f"{value:08x}" for value in values).encode()
    assert bytes(to_word(values)) == word
    assert from_word(word.upper()).tolist() == values.tolist()
    with pytest.raises(ValueError, match="hexadecimal"):
        from_word(word[:-1] + b"g")


@pytest.mark.parametrize("line", [b"", b"a", b"a bc d", b" a  b "])
def test_a_line_splits_at_single_spaces(line):
    assert [bytes(word) for word in words_of(line)] == line.split(b" ")
