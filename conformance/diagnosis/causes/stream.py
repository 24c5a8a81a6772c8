"""Mistakes in reading and writing a stream: pieces, full buffers, pauses and closes."""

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
LONG = 1000
# Frames that any size limit allows, and enough of them to fill a loopback connection's buffers.
FILLING_LENGTH, _FLOOD_FRAMES = 15_000, 150
_BEYOND_BUFFERS = 2**21 + 1
_SHORTEST_TIMEOUT_SECONDS = 0.05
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
    """Passes if a call succeeds without the rest of its count, or of its values."""
    scripted = ScriptedWorld.join(world)
    data = frame(scripted.fresh(3))
    call = scripted.rank.request(verb, 0 if verb == "recv" else scripted.fresh(3))
    rest = data[4:] if cut < 4 else b""
    scripted.peers[0].write_in_pieces(data[:cut] + rest, [cut])
    call.expect_ok()


def read_ahead(verb: str, with_rank: bool) -> str:
    """A frame that is written together with the rank, or else with the frame before it."""
    call = "{port} recv from {peer}" if verb == "recv" else "{port} allreduce 3 exact"
    if with_rank:
        return "\n".join(["1 joins up to byte 0", "1 writes frame 3 exact", call])
    return "\n".join(["{peer} writes 2 x frame 3 exact", call, call])


def _send_behind(unread_frames: int) -> str:
    """Send more than the buffers hold, to a peer that has left these frames unread."""
    lengths = [FILLING_LENGTH] * unread_frames + [_BEYOND_BUFFERS]
    sends = [f"{{port}} send {length} to {{peer}}" for length in lengths]
    return "\n".join(["{peer} stops reading", *sends])


def _writes_much(e: Evidence) -> bool:
    is_long = e.own is not None and e.length >= FILLING_LENGTH and e.last_verb != "close"
    return is_long and e.passes(Sketch(e.role, (PlainCall("send", FILLING_LENGTH),)))


def _ends_uniform(values: Bits) -> bool:
    """True if the array ends in one repeated value, as it does once the adapter overwrites it."""
    return len(set(values[-8:])) == 1


def _first_wrong_byte(violation: Violation) -> int:
    marks = [it.offset for it in violation.events if isinstance(it, WrongByte)]
    assert violation.stream is not None
    return marks[0] if marks else len(violation.stream.received)


@STREAM.add("a rank that arrives in pieces is not read correctly", "stream.split")
def split_rank(e: Evidence) -> object:
    if not any(it.messages and (it.messages[0].cuts or not it.rank) for it in e.connections):
        return False
    whole = Sketch(e.role, (PlainCall("recv", 3),))
    is_split = e.sketch.rank_cuts or e.rule_id.startswith("stream.")
    return is_split and e.passes(whole) and not e.passes(replace(whole, rank_cuts=(1, 2, 3)))


@STREAM.add("a short read is taken as complete", "stream.split")
def short_read(e: Evidence) -> object:
    return split_frame(e) and any(e.survives(_leave_out, e.verb, cut) for cut in (2, 8))


@STREAM.add("a frame that arrives in pieces is not read correctly", "stream.split")
def split_frame(e: Evidence) -> object:
    may_be_split = e.has_split_frame or e.length >= LONG
    if e.verb not in READS or not may_be_split or e.check is Check.ERROR:
        return False
    wholes = [
        Sketch(e.role, (PlainCall(verb, 3),)) for verb in {step.verb for step, _ in e.history}
    ]
    if any(e.passes(it) and not e.passes(replace(it, cuts=(2, 4, 6, 12))) for it in wholes):
        return True
    return e.sketch.cuts and e.control_passes and e.resembles(e.experiments.play(e.sketch))


def _queued(e: Evidence) -> list[int]:
    return e.queued if e.verb in READS and e.check is not Check.ERROR else []


@STREAM.add("bytes that are read beyond the end of the {what} are lost", "stream.coalesced")
def read_ahead_is_lost(e: Evidence) -> object:
    queued = _queued(e)
    verbs = {step.verb for step, _ in e.history} & {"recv", "allreduce"} if queued else set()
    for verb in sorted(it for it in verbs if e.passes(Sketch.plain(e.role, it))):
        if 0 in queued and e.failure_in(read_ahead(verb, with_rank=True)):
            return {"what": "rank"}
        if any(queued) and e.failure_in(read_ahead(verb, with_rank=False)):
            return {"what": "frame"}
    return False


@STREAM.add("the start of a frame is lost if it comes with the frame before it", "stream.coalesced")
def partial_read_ahead_is_lost(e: Evidence) -> object:
    is_split = any(it.is_queued and it.cuts for peer in e.peers.values() for it in peer.frames)
    return is_split and _queued(e) and e.control_passes and e.failure_in(_READ_INTO_NEXT)


@STREAM.add("a call on one peer spoils what was read ahead from another", "peer.independent")
def read_ahead_is_shared(e: Evidence) -> object:
    if not (any(_queued(e)) and len(e.peers) > 1 and e.control_passes):
        return False
    failure = e.failure_in(_READ_IN_TURNS)
    # To take a ready frame from any peer goes wrong at once, with no reading ahead.
    return failure and not e.returned_early and len(e.of(failure).history) > 2


@STREAM.add("a full send buffer is treated as an error", "stream.slow-reader")
def full_buffer_is_error(e: Evidence) -> object:
    if e.kind != "error" or e.has_deadline or not _writes_much(e):
        return False
    failure = e.failure_in(_FLOOD)
    return failure and failure.kind == "error" and e.of(failure).longest_pause < _AT_ONCE_SECONDS


@STREAM.add("a partial write is not continued from where it stopped", "stream.slow-reader")
def partial_write(e: Evidence) -> object:
    """The place where a frame goes wrong moves with the room that is left in the buffers."""
    if not ((e.check in (Check.FRAME, Check.SILENCE) or e.kind == "hang") and _writes_much(e)):
        return False
    places = set()
    for unread_frames in (0, 6):
        failure = e.failure_in(_send_behind(unread_frames))
        if failure is None or failure.check is not Check.FRAME:
            return False
        if failure.arrays and _ends_uniform(failure.arrays.seen):
            return False
        places.add(_first_wrong_byte(failure))
    return len(places) > 1


@STREAM.add("send returns while it still needs its array", "stream.slow-reader")
def send_keeps_array(e: Evidence) -> object:
    """The adapter overwrites the array after a send, as a rule with one value."""
    if not (e.verb == "send" and e.violation.arrays):
        return False
    expected, seen = e.violation.arrays.expected, e.violation.arrays.seen
    # The port's writer may overtake the adapter, and then the end of the frame is intact.
    if len(seen) == len(expected):
        wrong = differences(expected, seen, any_nan=False)
        if wrong.size > LONG and seen[wrong[-1]] and len(set(seen[wrong])) == 1:
            end = wrong[-1] + 1
            expected, seen = expected[:end], seen[:end]
    if not _ends_uniform(seen):
        return False
    is_zero = not seen[-1]
    is_varied = len(set(expected[-8:])) == 8
    return is_varied and (not is_zero or (e.all(Stalled) and e.control_passes))


@STREAM.add("close discards bytes that were sent but not delivered", "stream.queued-before-close")
def close_discards(e: Evidence) -> object:
    return e.is_cut_short and e.last_verb == "close" and e.control_passes


@STREAM.add("written bytes stay in a buffer that is not flushed")
def not_flushed(e: Evidence) -> object:
    is_missing = e.is_cut_short and e.kind == "hang" and e.verb == "send"
    with_close = f"{{port}} send {e.length} to {{peer}}\n{{port}} close"
    return is_missing and not e.control_passes and not e.failure_in(with_close)


@STREAM.add(
    "the coordinator blocks on a write while a worker is still writing", "stream.write-before-read"
)
def write_deadlock(e: Evidence) -> object:
    return e.check is Check.READING and e.all(Stalled) and e.control_passes


@STREAM.add("a peer's close discards the frames that it had sent", "stream.queued-before-close")
def peer_close_discards(e: Evidence) -> object:
    # The peers that have hung up, though not before they had written all that the call needs.
    done = [index for index, sent in e.due.items() if sent and sent.is_complete]
    peers = e.peers.values() if e.verb == "coordinator" else [e.peers[index] for index in done]
    endings = {it.ending.how for it in peers if it.ending and it.hung_up}
    is_open = e.check in (Check.SUCCESS, Check.WAITING) and e.kind in ("error", "hang")
    if not (endings and is_open):
        return False
    return e.control_passes and ("close" in endings or e.failure_in(_RECV_AFTER_CLOSE))


@STREAM.add("a half-close is taken for the end of both directions", "stream.half-close")
def half_close_ends_both(e: Evidence) -> object:
    half_closed = any(it.ending and it.ending.how == "half-close" for it in e.peers.values())
    is_due = e.check in (Check.SUCCESS, Check.FRAME)
    return half_closed and is_due and not e.violation.arrays and e.control_passes


@STREAM.add("close leaves a connection open", "stream.close-ends-it")
def close_leaves_open(e: Evidence) -> object:
    return e.check is Check.END and e.last_verb == "close"


@STREAM.add("a peer that is blocked in a write is not released")
def writer_not_released(e: Evidence) -> object:
    return e.check is Check.RELEASE


@STREAM.add("a short timeout is built in", "stream.split")
def short_timeout(e: Evidence) -> object:
    if e.kind != "error" or e.has_deadline or any(it.hung_up for it in e.connections):
        return False
    # The sketch leaves out what a stray has said, so its pass would not point to the pause.
    if e.verb == "coordinator" and any(it.rank is not None for it in e.strays):
        return False
    return e.longest_pause >= _SHORTEST_TIMEOUT_SECONDS and e.passes(e.sketch)


@STREAM.add("frames are lost or spoilt when many wait to be written")
def deep_queue(e: Evidence) -> object:
    is_deep = e.all(Stalled) and len(e.history) > MANY_FRAMES
    return is_deep and e.check is Check.FRAME and e.control_passes


@STREAM.add("likely: send returns while it still needs its buffer", "stream.slow-reader")
def send_keeps_buffer(e: Evidence) -> object:
    resumed = [it.time for it in e.all(Stalled) if not it.is_stalled]
    sends = [it.time for it in e.replies if it.verb == "send"]
    returned_early = resumed and sends and sends[0] < resumed[0]
    # One such send alone arrives whole, so the next one has spoilt it.
    return returned_early and e.violation.arrays and not e.failure_in(_send_behind(0))
