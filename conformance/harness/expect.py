"""Checks the bytes that a scripted peer receives, and labels the failures of a block of steps.

A check that passes takes its message out of the peer's inbox. A check that fails raises a
`ViolationError`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from conformance.harness.rank import AdapterCall
from conformance.model.events import KEPT_BYTES, BytesRead, WrongByte
from conformance.model.violation import Arrays, Check, Kind, ViolationError, fail
from conformance.network.peer import ScriptedPeer
from conformance.network.receiver import Receiver
from conformance.spec.arrays import Bits, differences, show_element
from conformance.spec.decoder import HEADER_BYTES, Frame, Message
from conformance.spec.oracle import frame, u32

# After a wrong byte, wait this long for more. The later bytes tell one mistake from another.
_EVIDENCE_SECONDS = 0.03
_WINDOW_BYTES = 24


@contextmanager
def setup() -> Iterator[None]:
    """Mark a failure in this block as a failure of set-up: a step that another rule covers."""
    try:
        yield
    except ViolationError as error:
        raise ViolationError(replace(error.violation, in_setup=True)) from None


@contextmanager
def example(text: str) -> Iterator[None]:
    """Attach this description of the current input to a failure in this block."""
    try:
        yield
    except ViolationError as error:
        raise ViolationError(replace(error.violation, example=text)) from None


def expect_announcement(peer: ScriptedPeer, rank: int) -> None:
    """Check that the peer has received this rank, and nothing after it."""
    expect_rank(peer, rank)
    expect_silence(peer)


def expect_rank(peer: Receiver, rank: int) -> None:
    _take(peer, _expect_message(peer, rank, None, None), f"rank {rank}")


def expect_frame(
    peer: Receiver,
    values: Bits,
    *,
    during: AdapterCall | None = None,
    any_nan: bool = False,
    addends: Sequence[Bits] = (),
    has_waited: bool = False,
) -> None:
    """Check that the peer's next frame holds these values.

    If the call `during` fails before the frame arrives, report that failure instead. `addends` are
    the inputs of a sum, for the diagnosis. With `has_waited`, judge what has already arrived.
    """
    message = _expect_message(peer, len(values), values, during, has_waited)
    seen = Frame(message.raw).values
    if (wrong := differences(values, seen, any_nan=any_nan)).size:
        index = int(wrong[0])
        _record_wrong_byte(peer, frame(values), HEADER_BYTES + 4 * index, f"element {index}")
        fail(
            Check.FRAME,
            "wrong",
            f"{show_element(values, index)} as element {index} of the frame to {peer.name}",
            f"it is {show_element(seen, index)}; {wrong.size} of {len(seen)} differ",
            arrays=Arrays(values, seen, tuple(addends)),
            stream=peer.stream(frame(values)),
        )
    _take(peer, message, None)


def take_frame(peer: ScriptedPeer) -> Bits:
    """Wait for the next frame and return its values, without checking them."""
    in_time = peer.loop.wait(lambda: peer.decoder.peek() or peer.ended)
    if not (message := peer.decoder.peek()):
        outcome = "the connection ended" if in_time else f"nothing for {peer.loop.last_wait}"
        start = f" ({peer.inbox[:_WINDOW_BYTES].hex(' ', -4)})" if peer.inbox else ""
        seen = f"it got {len(peer.inbox)} bytes{start}, then {outcome}"
        fail(Check.FRAME, "wrong" if in_time else "hang", f"a frame at {peer.name}", seen)
    _take(peer, message, None)
    return Frame(message.raw).values


def expect_silence(peer: Receiver) -> None:
    """Check, without waiting, that the peer has no bytes beyond those that checks have taken."""
    peer.receive()
    if extra := bytes(peer.inbox[:_WINDOW_BYTES]):
        peer.recorder.add(WrongByte(peer.name, extra, 0, 0, "no bytes were expected"))
        seen = f"{len(peer.inbox)} arrived: {extra[:16].hex(' ', -4)}"
        fail(Check.SILENCE, "wrong", f"no more bytes for {peer.name}", seen, stream=peer.stream())


def expect_at_most(peer: Receiver, due: bytes) -> None:
    """Check that what has arrived is a prefix of `due`, as a failed call may leave behind."""
    peer.receive()
    if not due.startswith(peer.inbox):
        pairs = enumerate(zip(due, peer.inbox, strict=False))
        first_wrong = next((offset for offset, (right, seen) in pairs if right != seen), len(due))
        del peer.inbox[:first_wrong]
        expect_silence(peer)


def expect_no_whole_frame(peer: Receiver) -> None:
    """Check that a failed round has delivered no complete frame.

    Part of a frame is legal, since a coordinator may start to write the sum early.
    """
    peer.receive()
    if message := peer.decoder.peek():
        stream = peer.stream()
        _take(peer, message, None)
        expected = f"no whole frame at {peer.name} from a failed round"
        seen = f"it got {len(stream.received)} bytes"
        fail(Check.NO_FRAME, "wrong", expected, seen, stream=stream)


def expect_end(peer: ScriptedPeer) -> None:
    if not peer.loop.wait(lambda: peer.ended):
        expected = f"the connection to {peer.name} to be closed"
        seen = f"it is still open after {peer.loop.last_wait}"
        fail(Check.END, "hang", expected, seen, stream=peer.stream())


def expect_release(writer: ScriptedPeer) -> None:
    """Check that the peer's blocked write finishes or fails, and that its connection then ends."""
    is_released = writer.loop.wait(lambda: not writer.is_writing)
    seen = f"it is still blocked after {writer.loop.last_wait}"
    writer.resume_reading()
    if not is_released:
        # A connection that is simply left open is a different mistake, with its own diagnosis.
        has_ended = writer.loop.await_idle(until=lambda: writer.ended)
        expected = f"the write of {writer.name} to finish or to fail"
        fail(Check.RELEASE if has_ended else Check.END, "hang", expected, seen)
    expect_end(writer)


def _expect_message(
    peer: Receiver,
    header: int,
    values: Bits | None,
    during: AdapterCall | None,
    has_waited: bool = False,
) -> Message:
    """Wait for a whole message that starts with `header`, and return it without taking it.

    The message is a frame with that count or, if `values` is None, the announcement of that rank.
    """
    start = u32(header)
    size = HEADER_BYTES if values is None else HEADER_BYTES + 4 * header

    def starts_right() -> bool:
        return start.startswith(peer.inbox[:HEADER_BYTES])

    def decided() -> bool:
        refused = during is not None and during.reply and during.reply.status != "ok"
        return bool(len(peer.inbox) >= size or not starts_right() or peer.ended or refused)

    in_time = decided() if has_waited else peer.loop.wait(decided)
    if starts_right() and (message := peer.decoder.peek()):
        return message
    check, due = (Check.ANNOUNCEMENT, start) if values is None else (Check.FRAME, frame(values))
    meaning = f"{'rank' if values is None else 'count'} {header}"
    if not starts_right():
        _record_wrong_byte(peer, start, 0, meaning)
        expected = f"{start.hex()} ({meaning}) at {peer.name}"
        seen = f"it got {peer.inbox[:HEADER_BYTES].hex()}"
        fail(check, "wrong", expected, seen, stream=peer.stream(due))
    if during is not None and in_time:
        during.expect_ok()
    if received := bytes(peer.inbox[:_WINDOW_BYTES]):
        peer.recorder.add(BytesRead(peer.name, received, len(peer.inbox), "and no more"))
    outcome = "the connection ended" if in_time else f"nothing for {peer.loop.last_wait}"
    expected, seen = f"{size} bytes ({meaning}) at {peer.name}", f"it got {len(peer.inbox)}"
    kind: Kind = "wrong" if in_time else "hang"
    fail(check, kind, expected, f"{seen}, then {outcome}", stream=peer.stream(due))


def _take(peer: Receiver, message: Message, meaning: str | None) -> None:
    peer.recorder.add(BytesRead(peer.name, message.raw[:KEPT_BYTES], len(message.raw), meaning))
    peer.decoder.advance(message)


def _record_wrong_byte(peer: Receiver, expected: bytes, word: int, meaning: str) -> None:
    """Record the first wrong byte in the 4 bytes at offset `word`, with the bytes around it."""
    peer.loop.pause(_EVIDENCE_SECONDS, until=lambda: peer.ended)
    offset = next(index for index in range(word, word + 4) if peer.inbox[index] != expected[index])
    start = max(0, word - 8)
    window = bytes(peer.inbox[start : start + _WINDOW_BYTES])
    remark = f"byte {offset} should be {expected[offset]:02x} ({meaning})"
    peer.recorder.add(WrongByte(peer.name, window, start, offset, remark))
