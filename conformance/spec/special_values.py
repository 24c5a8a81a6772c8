"""Bit patterns at the edges of float32, for the cases and the golden vectors."""

from itertools import permutations

from conformance.spec.arrays import INFINITY, LARGEST, SIGN, Bits, patterns

SPECIAL_BITS = {
    "zeros": [0x80000000, 0x00000000, 0x80000000],
    "subnormals": [0x00000001, 0x807FFFFF, 0x00400000, 0x80000001, 0x00012345],
    "extremes": [0x7F800000, 0xFF800000, 0x7F7FFFFF, 0xFF7FFFFF, 0x00800000],
    "quiet-nans": [
        0x7FC00000,
        0xFFC00000,
        0x7FC00001,
        0x7FFFFFFF,
        0xFFFFFFFF,
        0x7FD23456,
        0x7FE00000,
    ],
}
SIGNALLING_NANS = [0x7F800001, 0xFF800001, 0x7FBFFFFF, 0x7FA00000, 0xFF923456]

Columns = list[tuple[int, ...]]

ONE = 0x3F800000
HALF_ULP = 0x33800000
NAN = 0x7FC00000

# Each tuple is a column: the values of one element at ranks 0, 1 and 2.
ROUNDINGS: Columns = [
    (ONE, HALF_ULP, HALF_ULP),
    (ONE + 1, HALF_ULP, 0),
    (ONE, HALF_ULP + 1, 0),
    (ONE | SIGN, HALF_ULP + 1 | SIGN, 0),
    (0x4B800000, ONE, ONE),
    (LARGEST, 0x72FFFFFF, 0),
]
ZEROS: Columns = [(SIGN, SIGN, SIGN), (SIGN, 0, SIGN), (ONE, ONE | SIGN, SIGN), (0, 0, 0)]
SUBNORMALS: Columns = [
    (1, 1, 0),
    (1, 2, 4),
    (0x007FFFFF, 1, 0),
    (0x00800001, 0x80800000, 0),
    (0x80000003, 1, 0x80400000),
]
NON_FINITE: Columns = [
    (LARGEST, LARGEST, 0),
    (LARGEST | SIGN, LARGEST | SIGN, ONE),
    (LARGEST, LARGEST, LARGEST | SIGN),
    (INFINITY, ONE, ONE),
    (INFINITY, INFINITY | SIGN, ONE),
    (NAN, ONE, ONE),
    (0xFFC12345, INFINITY, 0),
    (0x7F800001, ONE, 0),
]


def every_order(columns: Columns) -> list[Bits]:
    """Return an array for each rank. Together they hold every permutation of every column."""
    elements = [element for column in columns for element in dict.fromkeys(permutations(column))]
    return [patterns(words) for words in zip(*elements, strict=True)]
