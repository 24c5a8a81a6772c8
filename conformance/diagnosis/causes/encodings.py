"""Causes for a port that encodes a rank or a frame wrongly.

ANNOUNCED and WRITTEN compare the bytes that the port wrote with each encoding in mistakes.py.
ACCEPTED is for a port that cannot read the right bytes: an experiment sends it a wrong encoding, to
see whether it accepts that instead.
"""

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
# Each wrong guess at what a port accepts costs a short hang, so only common mistakes are tried.
TRIED_MISTAKES = {
    *("is big-endian", "is in bytes", "is written in 8 bytes", "is written in 2 bytes"),
    *("is announced counting from 0", "are big-endian", "are written as float64"),
}


def _rank_fits(encode: Encoding, stream: Stream) -> bool:
    wrong = encode(Frame(stream.expected).header)
    return stream.received == wrong and wrong != stream.expected


def _count_fits(encode: Encoding, stream: Stream) -> bool:
    """True if the peer received this wrong count, and then the first value in either byte order."""
    count, first = Frame(stream.expected).header, stream.expected[HEADER_BYTES:][:4]
    if not any(first) or encode(count) == u32(count):
        return False
    return stream.received.startswith((encode(count) + first, encode(count) + first[::-1]))


def _values_fit(encode: ValueEncoding, stream: Stream) -> bool:
    right = Frame(stream.expected[: HEADER_BYTES + _COMPARED_BYTES])
    wrong = u32(right.header) + encode(right.values)
    return len(set(right.values)) > 1 and stream.received.startswith(wrong) and wrong != right.raw


def _join(world: World, announcement: bytes) -> None:
    joining = world.start_coordinator(2)
    world.connect("scripted 1").write(announcement)
    joining.expect_ok()


def _read(world: World, verb: str, count: bytes, payload: bytes) -> None:
    """Pass only if the port reads these bytes as a frame of _VALUES."""
    scripted = ScriptedWorld.join(world)
    # Adding -0 changes no value, so an all-reduce returns exactly what the port read.
    argument = 0 if verb == "recv" else patterns([SIGN] * len(_VALUES))
    call = scripted.rank.request(verb, argument)
    scripted.peers[0].write(count + payload)
    # A port that swaps the bytes of the count may swap those of the values too.
    if count == _COUNT or not same(_VALUES.byteswap(), call.values()):
        call.expect_values(_VALUES)


def _accepts_rank(encode: Encoding, evidence: Evidence) -> bool:
    if evidence.role != "coordinator" or evidence.passes(Sketch.plain(evidence.role, "recv")):
        return False
    # A port that reads too few bytes of a rank still joins on the right bytes, and misreads the
    # rest as the start of a frame.
    is_short = len(encode(1)) < HEADER_BYTES
    has_symptom = is_short or not evidence.survives(_join, u32(1))
    return has_symptom and evidence.survives(_join, encode(1))


def _accepts_frame(count: bytes, payload: bytes, evidence: Evidence) -> bool:
    if evidence.verb not in READS or evidence.passes(Sketch.plain(evidence.role, evidence.verb)):
        return False
    reads = partial(evidence.survives, _read, evidence.verb)
    return not reads(_COUNT, _PAYLOAD) and reads(count, payload)


def _register() -> None:
    def add(causes: Causes[Facts], cause: Diagnosis, test: Callable[[Facts], object]) -> None:
        causes.append(Cause(cause.text, cause.rule, test))

    for mistake, encode in RANKS.items():
        add(ANNOUNCED, of_rank(mistake), partial(_rank_fits, encode))
        if mistake in TRIED_MISTAKES:
            add(ACCEPTED, of_rank(mistake), partial(_accepts_rank, encode))
    for mistake, encode in COUNTS.items():
        add(WRITTEN, of_count(mistake), partial(_count_fits, encode))
        if mistake in TRIED_MISTAKES:
            add(
                ACCEPTED, of_count(mistake), partial(_accepts_frame, encode(len(_VALUES)), _PAYLOAD)
            )
    for mistake, encode_values in VALUES.items():
        add(WRITTEN, of_values(mistake), partial(_values_fit, encode_values))
        if mistake in TRIED_MISTAKES:
            accepts = partial(_accepts_frame, _COUNT, encode_values(_VALUES))
            add(ACCEPTED, of_values(mistake), accepts)


_register()


@ACCEPTED.add("a byte of the count is read as signed", "frame.count-little-endian")
def signed_count_byte(evidence: Evidence) -> object:
    if evidence.verb not in READS or not evidence.length & 0x80 or evidence.control_passes:
        return False
    lengths = {0x7F: True, 0x80: False, 0xC5: False, 0x100: True, 0x17F: True, 0x180: False}
    sketch = evidence.sketch.control()
    return all(
        evidence.passes(sketch.alone(length=length)) == passes for length, passes in lengths.items()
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


@np.errstate(all="ignore")
def wrong_encoding(evidence: Evidence) -> Diagnosis | None:
    """Return the cause if a scripted peer received a known wrong encoding."""
    if evidence.stream is None or evidence.check not in (Check.ANNOUNCEMENT, Check.FRAME):
        return None
    # Shrunk values are so simple that they fit many encodings. A frame of the right size is left to
    # the comparison of its values.
    if evidence.violation.example or (
        evidence.violation.arrays and len(evidence.stream.received) == len(evidence.stream.expected)
    ):
        return None
    causes = ANNOUNCED if evidence.check is Check.ANNOUNCEMENT else WRITTEN
    return causes.only(evidence.stream)
