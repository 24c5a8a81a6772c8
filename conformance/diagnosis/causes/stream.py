"""Causes in reading and writing a stream: split frames, full buffers, pauses and closes."""

from dataclasses import replace

from conformance.diagnosis.cause import Causes
from conformance.diagnosis.causes.circumstances import MANY_FRAMES
from conformance.diagnosis.evidence import READS, Evidence
from conformance.diagnosis.sketch import PlainCall, Sketch
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.model.events import Stalled, WrongByte
from conformance.model.violation import Check, Violation
from conformance.spec.arrays import Bits, differences
from conformance.spec.oracle import frame

STREAM = Causes[Evidence]()

# From about this many elements, a frame may arrive in pieces or fill a buffer by itself.
LONG_FRAME = 1000
# No port's size limit is likely to refuse a frame of FILLING_LENGTH elements. _FLOOD_FRAMES such
# frames fill the buffers of a loopback connection.
FILLING_LENGTH, _FLOOD_FRAMES = 15_000, 150
_BEYOND_BUFFERS = 2**21 + 1
_AT_ONCE_SECONDS = 0.2

_READ_INTO_NEXT = """
    {peer} writes 2 x frame 3 up to byte 2
    {port} recv from {peer}
    {peer} writes frame 3 up to byte 6
    {port} recv from {peer}
    {peer} writes the rest
    {port} recv from {peer}
"""
_READ_IN_TURNS = """
    world 3, port is rank 0
    1..2 writes 2 x frame 3
    0 recv from 1..2
    0 recv from 1..2
"""
_FLOOD = f"""
    {{peer}} stops reading
    repeat {_FLOOD_FRAMES}
      {{port}} send {FILLING_LENGTH} to {{peer}}
    end
"""
_RECV_AFTER_CLOSE = """
    {peer} writes frame 3
    {peer} closes
    {port} recv from {peer}
"""


def _leave_out(world: World, verb: str, cut: int) -> None:
    """Pass only if a call succeeds on a frame that lacks bytes from offset `cut` on.

    A cut inside the count drops only the rest of the count. A later cut drops all that follows.
    """
    scripted = ScriptedWorld.join(world)
    data = frame(scripted.fresh(3))
    call = scripted.rank.request(verb, 0 if verb == "recv" else scripted.fresh(3))
    rest = data[4:] if cut < 4 else b""
    scripted.peers[0].write_in_pieces(data[:cut] + rest, [cut])
    call.expect_ok()


def read_ahead(verb: str, with_rank: bool) -> str:
    """Return a scenario in which a frame is written together with the rank or the frame before."""
    call = "{port} recv from {peer}" if verb == "recv" else "{port} allreduce 3 exact"
    if with_rank:
        return "\n".join(["1 joins up to byte 0", "1 writes frame 3 exact", call])
    return "\n".join(["{peer} writes 2 x frame 3 exact", call, call])


def _send_behind(unread_frames: int) -> str:
    """Return a scenario that sends `unread_frames` frames and a huge one to a stalled reader."""
    lengths = [FILLING_LENGTH] * unread_frames + [_BEYOND_BUFFERS]
    sends = [f"{{port}} send {length} to {{peer}}" for length in lengths]
    return "\n".join(["{peer} stops reading", *sends])


def _writes_much(evidence: Evidence) -> bool:
    """True if the last call writes a long frame, and a plain send of FILLING_LENGTH passes."""
    is_long = (
        evidence.own_array is not None
        and evidence.length >= FILLING_LENGTH
        and evidence.last_verb != "close"
    )
    return is_long and evidence.passes(Sketch(evidence.role, (PlainCall("send", FILLING_LENGTH),)))


def _ends_uniform(values: Bits) -> bool:
    """True if the array ends in one repeated value, as it does once the adapter overwrites it."""
    return len(set(values[-8:])) == 1


def _first_wrong_byte(violation: Violation) -> int:
    marks = [event.offset for event in violation.events if isinstance(event, WrongByte)]
    assert violation.stream is not None
    return marks[0] if marks else len(violation.stream.received)


@STREAM.add("a rank that arrives in pieces is not read correctly", "stream.split")
def split_rank(evidence: Evidence) -> object:
    if not any(
        connection.messages and (connection.messages[0].cuts or not connection.rank)
        for connection in evidence.connections
    ):
        return False
    whole = Sketch(evidence.role, (PlainCall("recv", 3),))
    is_split = evidence.sketch.rank_cuts or evidence.rule_id.startswith("stream.")
    return (
        is_split
        and evidence.passes(whole)
        and not evidence.passes(replace(whole, rank_cuts=(1, 2, 3)))
    )


@STREAM.add("a short read is taken as complete", "stream.split")
def short_read(evidence: Evidence) -> object:
    return split_frame(evidence) and any(
        evidence.survives(_leave_out, evidence.verb, cut) for cut in (2, 8)
    )


@STREAM.add("a frame that arrives in pieces is not read correctly", "stream.split")
def split_frame(evidence: Evidence) -> object:
    may_be_split = evidence.has_split_frame or evidence.length >= LONG_FRAME
    if evidence.verb not in READS or not may_be_split or evidence.check is Check.ERROR:
        return False
    wholes = [
        Sketch(evidence.role, (PlainCall(verb, 3),))
        for verb in {step.verb for step, _ in evidence.history}
    ]
    if any(
        evidence.passes(whole) and not evidence.passes(replace(whole, cuts=(2, 4, 6, 12)))
        for whole in wholes
    ):
        return True
    return (
        evidence.sketch.cuts
        and evidence.control_passes
        and evidence.resembles(evidence.experiments.play(evidence.sketch))
    )


def _queued_for_read(evidence: Evidence) -> list[int]:
    return (
        evidence.queued_positions
        if evidence.verb in READS and evidence.check is not Check.ERROR
        else []
    )


@STREAM.add("bytes that are read beyond the end of the {what} are lost", "stream.coalesced")
def read_ahead_is_lost(evidence: Evidence) -> object:
    queued = _queued_for_read(evidence)
    if not queued:
        return False
    verbs = {step.verb for step, _ in evidence.history} & {"recv", "allreduce"}
    working = [verb for verb in verbs if evidence.passes(Sketch.plain(evidence.role, verb))]
    for verb in sorted(working):
        if 0 in queued and evidence.failure_in(read_ahead(verb, with_rank=True)):
            return {"what": "rank"}
        if any(queued) and evidence.failure_in(read_ahead(verb, with_rank=False)):
            return {"what": "frame"}
    return False


@STREAM.add("the start of a frame is lost if it comes with the frame before it", "stream.coalesced")
def partial_read_ahead_is_lost(evidence: Evidence) -> object:
    is_split = any(
        sent.is_queued and sent.cuts for peer in evidence.peers.values() for sent in peer.frames
    )
    return (
        is_split
        and _queued_for_read(evidence)
        and evidence.control_passes
        and evidence.failure_in(_READ_INTO_NEXT)
    )


@STREAM.add("a call on one peer spoils what was read ahead from another", "peer.independent")
def read_ahead_is_shared(evidence: Evidence) -> object:
    if not (
        any(_queued_for_read(evidence)) and len(evidence.peers) > 1 and evidence.control_passes
    ):
        return False
    failure = evidence.failure_in(_READ_IN_TURNS)
    # A port that takes a frame from whichever peer is ready has another fault. It fails within the
    # first two calls, or returns early.
    return failure and not evidence.returned_early and len(evidence.of(failure).history) > 2


@STREAM.add("a full send buffer is treated as an error", "stream.slow-reader")
def full_buffer_is_error(evidence: Evidence) -> object:
    if evidence.kind != "error" or evidence.has_deadline or not _writes_much(evidence):
        return False
    failure = evidence.failure_in(_FLOOD)
    return (
        failure
        and failure.kind == "error"
        and evidence.of(failure).longest_pause < _AT_ONCE_SECONDS
    )


@STREAM.add("a partial write is not continued from where it stopped", "stream.slow-reader")
def partial_write(evidence: Evidence) -> object:
    """True if a frame goes wrong at an offset that depends on the room left in the buffers."""
    if not (
        (evidence.check in (Check.FRAME, Check.SILENCE) or evidence.kind == "hang")
        and _writes_much(evidence)
    ):
        return False
    places = set()
    for unread_frames in (0, 6):
        failure = evidence.failure_in(_send_behind(unread_frames))
        if failure is None or failure.check is not Check.FRAME:
            return False
        if failure.arrays and _ends_uniform(failure.arrays.seen):
            return False
        places.add(_first_wrong_byte(failure))
    return len(places) > 1


@STREAM.add("send returns while it still needs its array", "stream.slow-reader")
def send_keeps_array(evidence: Evidence) -> object:
    """True if the frame shows what the adapter overwrote the array with after `send` returned.

    Most adapters overwrite the whole array with one value.
    """
    if not (evidence.verb == "send" and evidence.violation.arrays):
        return False
    expected, seen = evidence.violation.arrays.expected, evidence.violation.arrays.seen
    # If the port's writer overtakes the adapter's overwriting, the end of the frame is intact. Then
    # look at the end of the overwritten part instead.
    if len(seen) == len(expected):
        wrong = differences(expected, seen, any_nan=False)
        if wrong.size > LONG_FRAME and seen[wrong[-1]] and len(set(seen[wrong])) == 1:
            end = wrong[-1] + 1
            expected, seen = expected[:end], seen[:end]
    if not _ends_uniform(seen):
        return False
    is_zero = not seen[-1]
    is_varied = len(set(expected[-8:])) == 8
    return is_varied and (not is_zero or (evidence.all(Stalled) and evidence.control_passes))


@STREAM.add("close discards bytes that were sent but not delivered", "stream.queued-before-close")
def close_discards(evidence: Evidence) -> object:
    return evidence.is_cut_short and evidence.last_verb == "close" and evidence.control_passes


@STREAM.add("written bytes stay in a buffer that is not flushed")
def not_flushed(evidence: Evidence) -> object:
    is_missing = evidence.is_cut_short and evidence.kind == "hang" and evidence.verb == "send"
    with_close = f"{{port}} send {evidence.length} to {{peer}}\n{{port}} close"
    return is_missing and not evidence.control_passes and not evidence.failure_in(with_close)


@STREAM.add(
    "the coordinator blocks on a write while a worker is still writing", "stream.write-before-read"
)
def write_deadlock(evidence: Evidence) -> object:
    return evidence.check is Check.READING and evidence.all(Stalled) and evidence.control_passes


@STREAM.add("a peer's close discards the frames that it had sent", "stream.queued-before-close")
def peer_close_discards(evidence: Evidence) -> object:
    # A peer counts only if it wrote all that the call needs before it hung up.
    done = [index for index, sent in evidence.due.items() if sent and sent.is_complete]
    peers = (
        evidence.peers.values()
        if evidence.verb == "coordinator"
        else [evidence.peers[index] for index in done]
    )
    endings = {peer.ending.how for peer in peers if peer.ending and peer.hung_up}
    has_failed = evidence.kind in ("error", "hang")
    if not (endings and has_failed and evidence.check in (Check.SUCCESS, Check.WAITING)):
        return False
    return evidence.control_passes and (
        "close" in endings or evidence.failure_in(_RECV_AFTER_CLOSE)
    )


@STREAM.add("a half-close is taken for the end of both directions", "stream.half-close")
def half_close_ends_both(evidence: Evidence) -> object:
    half_closed = any(
        peer.ending and peer.ending.how == "half-close" for peer in evidence.peers.values()
    )
    has_symptom = evidence.check in (Check.SUCCESS, Check.FRAME)
    return half_closed and has_symptom and not evidence.violation.arrays and evidence.control_passes


@STREAM.add("close leaves a connection open", "stream.close-ends-it")
def close_leaves_open(evidence: Evidence) -> object:
    return evidence.check is Check.END and evidence.last_verb == "close"


@STREAM.add("a peer that is blocked in a write is not released")
def writer_not_released(evidence: Evidence) -> object:
    return evidence.check is Check.RELEASE


@STREAM.add("a short timeout is built in", "stream.split")
def short_timeout(evidence: Evidence) -> object:
    if (
        evidence.kind != "error"
        or evidence.has_deadline
        or any(connection.hung_up for connection in evidence.connections)
    ):
        return False
    # The sketch omits what a stray wrote, so its pass would not prove that the pause is at fault.
    if evidence.verb == "coordinator" and any(stray.rank is not None for stray in evidence.strays):
        return False
    return evidence.passes(evidence.sketch) and evidence.pause_is_to_blame


@STREAM.add("frames are lost or spoilt when many wait to be written")
def deep_queue(evidence: Evidence) -> object:
    is_deep = evidence.all(Stalled) and len(evidence.history) > MANY_FRAMES
    return is_deep and evidence.check is Check.FRAME and evidence.control_passes


@STREAM.add("likely: send returns while it still needs its buffer", "stream.slow-reader")
def send_keeps_buffer(evidence: Evidence) -> object:
    resumed = [stall.time for stall in evidence.all(Stalled) if not stall.is_stalled]
    sends = [reply.time for reply in evidence.replies if reply.verb == "send"]
    returned_early = resumed and sends and sends[0] < resumed[0]
    # If one large send to a stalled reader arrives intact, then a later send spoilt this frame.
    return returned_early and evidence.violation.arrays and not evidence.failure_in(_send_behind(0))
