"""Defines the lengths, values and short steps that several modules of cases share."""

from collections.abc import Callable, Sequence
from itertools import permutations
from typing import NamedTuple

import numpy as np

from conformance.cases.registry import labelled
from conformance.harness.expect import expect_frame
from conformance.harness.rank import AdapterCall, Rank
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.model.violation import Check
from conformance.network.peer import ScriptedPeer
from conformance.spec.arrays import INFINITY, QUIET, SIGN, Bits, patterns

Transfer = Callable[[ScriptedWorld, Bits], None]
Ending = Callable[[ScriptedPeer], None]

DIRECTIONS: dict[str, Transfer] = {
    "send": ScriptedWorld.check_send,
    "recv": ScriptedWorld.check_recv,
}
ENDINGS: dict[str, Ending] = {"close": ScriptedPeer.close, "reset": ScriptedPeer.reset}
READING_VERBS = labelled("recv", "allreduce")
WORKER_ORDERS = labelled(*permutations((1, 2)), *permutations((1, 2, 3)))
CONNECT_ORDERS = {**WORKER_ORDERS, "twelve": (7, 11, 2, 10, 1, 9, 3, 8, 4, 6, 5)}

# With its count, a frame of 2^n - 1 elements exactly fills a buffer whose size is a power of two.
LENGTHS: dict[str, Sequence[int]] = {
    "1-to-70": range(1, 71),
    **{f"around-{2**power}": range(2**power - 1, 2**power + 2) for power in range(7, 19)},
    "71-to-300": range(71, 301),
    "three-halves": [3 * 2**power for power in range(7, 16)],
    "decimal": [100, 250, 364, 365, 375, 1000, 1001, 2500, 10_000, 25_000, 100_000],
}

# A stray is a connection that is not a worker. Each entry is what it writes, and whether it then
# hangs up.
STRAYS = {
    "probe": (b"", True),
    "short": (b"\x01\x00", True),
    "silent": (b"", False),
    "http": (b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", False),
    "tls": (bytes.fromhex("160301020001"), False),
    # A hello of under 256 bytes, as from `curl --tls-max 1.2`, reads as rank 66,326.
    "short-tls": (bytes.fromhex("16030100d201"), False),
    "short-then-silent": (b"\x01\x00", False),
    "ssh": (b"SSH-2.0-OpenSSH_9.2\r\n", True),
}

# Together these are all the offsets inside a frame of two elements.
FRAME_PARTS = {"in-count": range(1, 4), "in-values": range(4, 12)}

# Each entry is a world size and a worker's rank. The far ranks are too high for a small table,
# batch or bit mask.
NEAR_WORKERS = {"1": (4, 1), "2": (4, 2), "3": (4, 3)}
FAR_WORKERS = {"9-of-10": (10, 9), "40-of-70": (70, 40), "69-of-70": (70, 69)}

# A frame of this length overfills the kernel buffers of a loopback connection.
BEYOND_BUFFERS = 9 * 2**17 + 1

# Special values are repeated to these lengths, since a vector loop treats its body and its tail
# differently, and large arrays may take another path. With 0, each value appears once.
ODD_LENGTH = 127
SPREADS = {"short": 0, "vectors": 131, "long": 70_001}

# Some of these counts wrap: to a size of 0 or 4 bytes in 32 bits, or to a count of 1 in 24 bits.
HUGE_COUNTS = {
    f"{count:08x}": count
    for count in (0x01000001, 0x40000000, 0x40000001, 0x7FFFFFFF, 0x80000000, 0x80000001, 2**32 - 1)
}
MEMORY_ALLOWANCE = 2**30


class Amount(NamedTuple):
    """A count or a size that is larger under `--thorough`."""

    default: int
    thorough: int

    def of(self, world: World) -> int:
        return self.thorough if world.thorough else self.default


def spread(words: Sequence[int] | Bits, length: int) -> Bits:
    """Repeat the words to fill `length` elements. The result always holds every word."""
    return np.tile(patterns(words), length // len(words) + 1)[: max(length, len(words))]


def with_special_ends(values: Bits) -> Bits:
    """Put special values at both ends, to test a path that only the largest arrays take."""
    specials = spread([SIGN, 1, SIGN, 0x80000003, INFINITY | QUIET], ODD_LENGTH)
    values[:ODD_LENGTH] = values[-ODD_LENGTH:] = specials
    return values


def start_call(
    scripted: ScriptedWorld, verb: str, length: int, index: int = -1
) -> tuple[AdapterCall, Bits, Bits]:
    """Start a `recv` or an `allreduce` that lacks only the frame of the peer at `index`.

    Return the call, the values that this peer must still write, and the call's right result.
    """
    index %= len(scripted.peers)
    if verb == "recv":
        values = scripted.fresh(length)
        return scripted.rank.recv(index), values, values
    reduction = scripted.start_allreduce(scripted.inputs(length))
    reduction.deliver_except(index)
    return reduction.call, reduction.due[index], reduction.total


def start_reading(
    scripted: ScriptedWorld, verb: str, length: int, index: int = -1
) -> tuple[AdapterCall, Bits]:
    """Do `start_call`, and check that the call waits. Return the call and the missing values."""
    call, due, _ = start_call(scripted, verb, length, index)
    call.expect_waiting(f"for the frame of {scripted.peers[index].name}")
    return call, due


def start_bad_round(
    scripted: ScriptedWorld, own: int, other: int | None, index: int = -1
) -> AdapterCall:
    """Start an all-reduce of `own` elements that must fail, and return the call.

    The peer at `index` writes a frame of `other` elements, or closes if `other` is None.
    """
    reducing, _ = start_reading(scripted, "allreduce", own, index)
    if other is None:
        scripted.peers[index].close()
    else:
        scripted.peers[index].send_frame(scripted.fresh(other))
    return reducing


def start_blocked_write(writer: ScriptedPeer, values: Bits) -> None:
    """Make the peer act like a blocking `send`: it writes a frame, and reads nothing meanwhile."""
    writer.stop_reading()
    writer.shrink_send_buffer()
    writer.send_frame(values)
    writer.settle()


def check_sends_to_a_stalled_reader(scripted: ScriptedWorld, lengths: Sequence[int]) -> None:
    """Send frames of these lengths until one blocks. Then let the peer read, and check them."""
    reader, frames = scripted.peers[0], []
    reader.stop_reading()
    for length in lengths:
        frames.append(scripted.fresh(length))
        sending = scripted.rank.send(0, frames[-1])
        if not scripted.world.loop.await_idle(0.02, until=sending.has_replied):
            break
        sending.expect_ok()
    reader.resume_reading()
    for values in frames:
        expect_frame(reader, values, during=sending)
    sending.expect_ok()
    scripted.check_usable()


def expect_info(rank: Rank, check: Check, legal: set[str]) -> None:
    """Check that the rank or the world size that the port reports is one of the `legal` texts."""
    call = rank.request("info")
    words = call.expect_ok().text.split(" ")
    if len(words) != 2:
        call.fail(Check.REPLY_FORM, "malformed", "`@ok RANK WORLD_SIZE`")
    field, seen = ("rank", words[0]) if check is Check.OWN_RANK else ("world size", words[1])
    if seen not in legal:
        expected = f"the {field} {' or '.join(sorted(legal))}"
        call.fail(check, "wrong", expected, f"{rank.name} says {seen}")
