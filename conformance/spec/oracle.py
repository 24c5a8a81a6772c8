"""The oracle, which computes the right bytes of a rank and of a frame, and the right sum."""

from collections.abc import Sequence

import numpy as np

from conformance.spec.arrays import Bits, bits, floats, patterns


def u32(number: int) -> bytes:
    return number.to_bytes(4, "little")


def frame(values: Bits) -> bytes:
    return u32(len(values)) + np.ascontiguousarray(values, "<u4").data


def payload_values(payload: bytes | memoryview) -> Bits:
    return np.frombuffer(payload, dtype="<u4").astype(np.uint32, copy=False)


def rank_order_sum(inputs: Sequence[Bits]) -> Bits:
    """Return ((inputs[0] + inputs[1]) + inputs[2]) + ... in float32."""
    _require_subnormals()
    total = floats(inputs[0]).copy()
    with np.errstate(all="ignore"):
        for values in inputs[1:]:
            total += floats(values)
    return bits(total)


def _require_subnormals() -> None:
    # Loading any library built with -ffast-math switches the whole process to flush-to-zero.
    smallest = floats(patterns([1]))
    if bits(smallest + smallest)[0] != 2:
        raise RuntimeError(
            "this process flushes subnormals to zero, so it cannot judge sums; "
            "a library built with -ffast-math is the usual cause"
        )
