"""Diagnoses from the bytes that an implementation wrote."""

import numpy as np

from conformance.spec.arrays import Bits, floats
from conformance.spec.oracle import frame, u32

PARTIAL_WRITE = "only part of a frame is written, as when a partial write is not continued"


def only(causes: list[str]) -> str | None:
    """The cause, if the evidence fits exactly one."""
    return causes[0] if len(set(causes)) == 1 else None


def diagnose_announcement(rank: int, seen: bytes) -> str | None:
    spellings = {
        "the rank is big-endian": rank.to_bytes(4, "big"),
        "the rank is announced counting from 0": u32(rank - 1),
        "the rank is announced one too high": u32(rank + 1),
        "the rank is written as text": f"{rank}\n".encode(),
        "the rank is written as a float": np.array([rank], "<f4").tobytes(),
        "the rank is written in 2 bytes": u32(rank)[:2],
        "the rank is written in 1 byte": u32(rank)[:1],
    }
    if rank > 0xFF:
        spellings["the rank is cut to 8 bits"] = u32(rank & 0xFF)
    return only([cause for cause, spelling in spellings.items() if seen == spelling])


def diagnose_frame(values: Bits, seen: bytes, *, reported_sent: bool) -> str | None:
    """Why `seen`, all that has arrived, is not the frame of these values."""
    count, right = len(values), frame(values)
    if not count or not seen:
        return None
    payload = right[4:]
    if right.startswith(seen):
        return PARTIAL_WRITE if reported_sent and len(seen) > 4096 else None
    if seen[:4] == right[:4]:
        with np.errstate(all="ignore"):
            doubles = floats(values[:64]).astype("<f8").tobytes()
        bodies = {
            "the values are written as float64": doubles,
            "the count is written in 8 bytes": bytes(4) + payload[:256],
        }
        causes = [cause for cause, body in bodies.items() if seen.startswith(body, 4)]
        return only(causes) if len(seen) > len(right) and values[0] else None
    headers = {
        "the count is big-endian": count.to_bytes(4, "big"),
        "the count is in bytes": u32(4 * count),
        "the count is in bytes, its own four included": u32(4 * count + 4),
        "the count is written as a float": np.array([count], "<f4").tobytes(),
        "the count is written in 2 bytes": u32(count)[:2],
        "the count is cut to 8 bits": u32(count & 0xFF),
        "the count is cut to 16 bits": u32(count & 0xFFFF),
        "the count is missing": b"",
    }
    # The values behind it show that the count alone is off, in whichever byte order they are.
    starts = (payload[:4], payload[:4][::-1])
    causes = [
        cause
        for cause, header in headers.items()
        if any(seen.startswith(header + start) for start in starts)
    ]
    return only(causes) if values[0] else None
