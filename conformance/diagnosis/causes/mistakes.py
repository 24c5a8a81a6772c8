"""The known wrong encodings of a rank, a count and a frame's values.

Each key completes a sentence that starts "the rank", "the count" or "the values".
"""

from collections.abc import Callable

import numpy as np

from conformance.diagnosis.cause import Diagnosis
from conformance.spec.arrays import Bits, floats
from conformance.spec.oracle import u32
from conformance.spec.rules import RULES

Encoding = Callable[[int], bytes]
ValueEncoding = Callable[[Bits], bytes]

_NUMBERS: dict[str, Encoding] = {
    "is big-endian": lambda number: number.to_bytes(4, "big"),
    "is written in 8 bytes": lambda number: number.to_bytes(8, "little"),
    "is written in 8 big-endian bytes": lambda number: number.to_bytes(8, "big"),
    "is written in 2 bytes": lambda number: u32(number)[:2],
    "is written in 1 byte": lambda number: u32(number)[:1],
    "is written as a float": lambda number: np.array([number], "<f4").tobytes(),
    "is written as text": lambda number: b"%d\n" % number,
    "is one too high": lambda number: u32(number + 1),
    "is cut to 8 bits": lambda number: u32(number & 0xFF),
    "is cut to 16 bits": lambda number: u32(number & 0xFFFF),
}
RANKS: dict[str, Encoding] = {
    **_NUMBERS,
    "is announced counting from 0": lambda number: u32(number - 1),
}
COUNTS: dict[str, Encoding] = {
    "is in bytes": lambda number: u32(4 * number),
    **_NUMBERS,
    "is in bytes, its own four included": lambda number: u32(4 * number + 4),
    "is one too low": lambda number: u32(number - 1),
    "is missing": lambda number: b"",
}
VALUES: dict[str, ValueEncoding] = {
    "are big-endian": lambda values: values.astype(">u4").tobytes(),
    "are written as float64": lambda values: floats(values).astype("<f8").tobytes(),
    "are written as float16": lambda values: floats(values).astype("<f2").tobytes(),
}


def of_rank(mistake: str) -> Diagnosis:
    return Diagnosis(f"the rank {mistake}", RULES["join.rank-little-endian"])


def of_count(mistake: str) -> Diagnosis:
    return Diagnosis(f"the count {mistake}", RULES["frame.count-little-endian"])


def of_values(mistake: str) -> Diagnosis:
    return Diagnosis(f"the values {mistake}", RULES["frame.values-little-endian"])
