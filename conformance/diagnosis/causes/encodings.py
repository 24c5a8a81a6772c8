"""Known wrong encodings of a rank or a frame: seen in what a port writes, tried on its reader."""

from collections.abc import Callable
from functools import partial

import numpy as np

from conformance.diagnosis.cause import Cause, Causes, Diagnosis, Facts
from conformance.diagnosis.causes.mistakes import (
    COUNTS,
    RANKS,
    VALUES,
    Encoding,
    ValueEncoding,
    of_count,
    of_rank,
    of_values,
)
from conformance.diagnosis.evidence import READS, Evidence
from conformance.diagnosis.sketch import Sketch
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.model.violation import Check, Stream
from conformance.spec.arrays import SIGN, noise, patterns, same
from conformance.spec.decoder import HEADER_BYTES, Frame
from conformance.spec.oracle import u32

WRITTEN = Causes[Stream]()
ANNOUNCED = Causes[Stream]()
ACCEPTED = Causes[Evidence]()

_COMPARED_BYTES = 256
_VALUES = noise(3, seed=0)
_COUNT = u32(len(_VALUES))
_PAYLOAD = _VALUES.astype("<u4").tobytes()
# A wrong guess at a reader costs a short hang, so only the common mistakes are tried.
TRIED = {
    *("is big-endian", "is in bytes", "is written in 8 bytes", "is written in 2 bytes"),
    *("is announced counting from 0", "are big-endian", "are written as float64"),
}


def _announced(encode: Encoding, stream: Stream) -> bool:
    return stream.received != stream.expected and stream.received == encode(
        Frame(stream.expected).header
    )


def _counted(encode: Encoding, stream: Stream) -> bool:
    """The first value behind it, in either byte order, shows that the count alone is off."""
    count, first = Frame(stream.expected).header, stream.expected[HEADER_BYTES:][:4]
    if not any(first) or encode(count) == u32(count):
        return False
    return stream.received.startswith((encode(count) + first, encode(count) + first[::-1]))


def _valued(encode: ValueEncoding, stream: Stream) -> bool:
    right = Frame(stream.expected[: HEADER_BYTES + _COMPARED_BYTES])
    wrong = u32(right.header) + encode(right.values)
    return len(set(right.values)) > 1 and stream.received.startswith(wrong) and wrong != right.raw


def _join(world: World, announcement: bytes) -> None:
    joining = world.start_coordinator(2)
    world.connect("scripted 1").write(announcement)
    joining.expect_ok()


def _read(world: World, verb: str, count: bytes, payload: bytes) -> None:
    scripted = ScriptedWorld.join(world)
    # Adding -0 changes nothing, so the result is what was read.
    argument = 0 if verb == "recv" else patterns([SIGN] * len(_VALUES))
    call = scripted.rank.request(verb, argument)
    scripted.peers[0].write(count + payload)
    # Whoever gets the count's byte order wrong may do so for the values too.
    if count == _COUNT or not same(_VALUES.byteswap(), call.values()):
        call.expect_values(_VALUES)


def _accepts_rank(encode: Encoding, e: Evidence) -> bool:
    if e.role != "coordinator" or e.passes(Sketch.plain(e.role, "recv")):
        return False
    # A rank that is read too short joins, and leaves the rest of its bytes to spoil a frame.
    is_short = len(encode(1)) < HEADER_BYTES
    return (is_short or not e.survives(_join, u32(1))) and e.survives(_join, encode(1))


def _accepts_frame(count: bytes, payload: bytes, e: Evidence) -> bool:
    if e.verb not in READS or e.passes(Sketch.plain(e.role, e.verb)):
        return False
    return not e.survives(_read, e.verb, _COUNT, _PAYLOAD) and e.survives(
        _read, e.verb, count, payload
    )


def _register() -> None:
    def add(causes: Causes[Facts], cause: Diagnosis, test: Callable[[Facts], object]) -> None:
        causes.append(Cause(cause.text, cause.rule, test))

    for mistake, encode in RANKS.items():
        add(ANNOUNCED, of_rank(mistake), partial(_announced, encode))
        if mistake in TRIED:
            add(ACCEPTED, of_rank(mistake), partial(_accepts_rank, encode))
    for mistake, encode in COUNTS.items():
        add(WRITTEN, of_count(mistake), partial(_counted, encode))
        if mistake in TRIED:
            add(
                ACCEPTED, of_count(mistake), partial(_accepts_frame, encode(len(_VALUES)), _PAYLOAD)
            )
    for mistake, encode_values in VALUES.items():
        add(WRITTEN, of_values(mistake), partial(_valued, encode_values))
        if mistake in TRIED:
            accepts = partial(_accepts_frame, _COUNT, encode_values(_VALUES))
            add(ACCEPTED, of_values(mistake), accepts)


_register()


@ACCEPTED.add("a byte of the count is read as signed", "frame.count-little-endian")
def signed_count_byte(e: Evidence) -> object:
    if e.verb not in READS or not e.length & 0x80 or e.control_passes:
        return False
    lengths = {0x7F: True, 0x80: False, 0xC5: False, 0x100: True, 0x17F: True, 0x180: False}
    sketch = e.sketch.control()
    return all(
        e.passes(sketch.alone(length=length)) == passes for length, passes in lengths.items()
    )


@WRITTEN.add("other bytes are written in front of a frame", "frame.no-extra-bytes")
def prefixed(stream: Stream) -> object:
    start = stream.expected[:_COMPARED_BYTES]
    return len(start) > 2 * HEADER_BYTES and stream.received.find(start, 0, 2 * _COMPARED_BYTES) > 0


@WRITTEN.add("other bytes are written between the count and the values", "frame.no-extra-bytes")
def padded(stream: Stream) -> object:
    values = stream.expected[HEADER_BYTES:_COMPARED_BYTES]
    gap = stream.received[HEADER_BYTES : max(0, stream.received.find(values, 0, 1024))]
    is_wide_count = gap == bytes(HEADER_BYTES)
    has_count = stream.received.startswith(stream.expected[:HEADER_BYTES])
    return has_count and len(values) > 4 and any(values) and gap and not is_wide_count


def wrong_encoding(e: Evidence) -> Diagnosis | None:
    """The wrong encoding that a scripted peer has received, if it is a known one."""
    if e.stream is None or e.check not in (Check.ANNOUNCEMENT, Check.FRAME):
        return None
    # A frame of the right size has only wrong values, and simple ones fit many encodings.
    if e.violation.example or (
        e.violation.arrays and len(e.stream.received) == len(e.stream.expected)
    ):
        return None
    with np.errstate(all="ignore"):
        return (ANNOUNCED if e.check is Check.ANNOUNCEMENT else WRITTEN).only(e.stream)
