"""The protocol as bytes, with no I/O.

A worker opens its connection with an announcement: its rank. From then on both sides write
frames: an element count, then that many float32 values. Everything is little-endian, and
ranks and counts are unsigned 32-bit words.
"""

import struct
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tcpreduce.errors import FrameTooLargeError, LengthMismatchError, RankError

Floats: TypeAlias = NDArray[np.float32]

ELEMENT = np.dtype("<f4")
ELEMENT_SIZE = 4
WORD_SIZE = 4
MAX_COUNT = 2**32 - 1
# Text and a small big-endian rank both read as 2^24 or more. Keeping ranks below that tells most
# stray clients apart from a misconfigured worker.
MAX_WORLD_SIZE = 2**24
# A TLS handshake record of under 256 bytes starts with one of these, depending on its version.
_SHORT_TLS_HELLOS = {bytes([0x16, 3, minor, 0]) for minor in range(5)}
_EMPTY_FRAME_HINT = (
    "; barrier, broadcast and check_layout start with 0 elements, and so does a sum that repeats "
    "the layout check because it has other gradients"
)

encode_word = struct.Struct("<I").pack


def decode_word(word: bytes | bytearray | memoryview) -> int:
    return int.from_bytes(word, "little")


def payload_of(values: Floats) -> memoryview:
    """View a flat, contiguous array of `ELEMENT` as the bytes that follow its count."""
    return values.view(np.uint8).data


def check_count(count: int, max_elements: int, subject: str) -> None:
    if count > max_elements:
        raise FrameTooLargeError(
            f"{subject} has {count} elements, over the frame limit of {max_elements} "
            "(set max_elements to change it)"
        )


def length_mismatch(
    expected: bytes, got: bytes | memoryview, sender: object
) -> LengthMismatchError:
    """Return the error for a received header that differs from the expected one."""
    own_count, their_count = decode_word(expected), decode_word(got)
    hint = "" if own_count and their_count else _EMPTY_FRAME_HINT
    return LengthMismatchError(
        f"allreduce length mismatch: expected {own_count}, got {their_count} from {sender}{hint}"
    )


def check_world_size(world_size: int) -> None:
    if world_size <= 0:
        raise RankError(f"world_size must be > 0, got {world_size}")
    if world_size > MAX_WORLD_SIZE:
        raise RankError(f"world_size must be at most {MAX_WORLD_SIZE}, got {world_size}")


def is_stray(announcement: bytes, world_size: int) -> bool:
    """True if the announcement comes from some other kind of client, and not from a worker."""
    rank = decode_word(announcement)
    return rank >= MAX_WORLD_SIZE or (rank >= world_size and announcement in _SHORT_TLS_HELLOS)


def check_worker_rank(rank: int, world_size: int | None) -> None:
    if not 0 < rank < (world_size or MAX_WORLD_SIZE):
        bound = f"the world size, {world_size}" if world_size else MAX_WORLD_SIZE
        raise RankError(f"invalid worker rank {rank}: it must be above 0 and below {bound}")
