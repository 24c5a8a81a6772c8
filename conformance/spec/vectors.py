"""Builds the golden vectors: known bytes and sums for a port's own unit tests."""

from collections.abc import Sequence
from typing import Any

from conformance.spec import special_values as special
from conformance.spec.arrays import Bits, bits, is_nan, noise, patterns
from conformance.spec.oracle import frame, rank_order_sum, u32

SCHEMA = 1


def golden_vectors() -> dict[str, Any]:
    frames = {
        "empty": patterns([]),
        "ordinary": bits([1, 2.5, -3]),
        **{name: patterns(words) for name, words in special.SPECIAL_BITS.items()},
        "two-byte-count": noise(258, seed=1),
    }
    sums = {
        "world-of-one": [bits([1, -0.0])],
        "empty": [patterns([])] * 2,
        "cancellation": [bits([1e8]), bits([1]), bits([-1e8])],
        "eight-ranks": [noise(19, seed=rank) for rank in range(8)],
        "ties": special.every_order(special.ROUNDINGS),
        "zeros": special.every_order(special.ZEROS),
        "subnormals": special.every_order(special.SUBNORMALS),
        "non-finite": special.every_order(special.NON_FINITE),
    }
    return {
        "schema": SCHEMA,
        "ranks": [{"rank": rank, "bytes": u32(rank).hex()} for rank in (1, 2, 255, 256, 258, 299)],
        "frames": [
            *(_frame(name, values, "must") for name, values in frames.items()),
            _frame("signalling-nans", patterns(special.SIGNALLING_NANS), "should"),
        ],
        "sums": [_sum(name, inputs) for name, inputs in sums.items()],
    }


def _frame(name: str, values: Bits, level: str) -> dict[str, Any]:
    return {"name": name, "level": level, "values": _words(values), "bytes": frame(values).hex()}


def _sum(name: str, inputs: Sequence[Bits]) -> dict[str, Any]:
    total = rank_order_sum(inputs)
    words = ["nan" if nan else word for word, nan in zip(_words(total), is_nan(total), strict=True)]
    return {"name": name, "inputs": [_words(values) for values in inputs], "sum": words}


def _words(values: Bits) -> list[str]:
    return [f"{word:08x}" for word in values]
