"""Waits and checks that probe applies to a program in either role."""

from collections.abc import Iterator
from signal import SIGABRT

from conformance.diagnosis.causes.bursts import Burst
from conformance.harness.program_peer import ProgramPeer
from conformance.harness.program_world import Program
from conformance.model.errors import NoVerdictError
from conformance.model.events import BytesRead, Exited
from conformance.model.violation import Check, fail
from conformance.spec.decoder import HEADER_BYTES, SKIMMED_BYTES, Decoder
from conformance.tools.probe.script import DECODE_HINT, LONGEST_ROUND, SLOW_HINT

_MOST_FRAMES = 100
_LONGEST_FRAME = HEADER_BYTES + 4 * LONGEST_ROUND


def await_message(program: Program, peer: ProgramPeer) -> None:
    """Wait until a whole message has come, the program has closed or exited, or time is up."""

    def is_whole() -> bool:
        size = peer.decoder.size_of(peer.decoder.header or 0)
        return len(peer.inbox) >= size or len(peer.inbox) > _LONGEST_FRAME

    peer.loop.wait(lambda: is_whole() or peer.is_over or program.exit())
    while program.exit() and peer.receive():
        pass
    if len(peer.inbox) > _LONGEST_FRAME and (peer.decoder.header or 0) > LONGEST_ROUND:
        cause = f"a frame has {peer.decoder.header:,} elements, over the limit of {LONGEST_ROUND:,}"
        raise NoVerdictError(cause, f"run the program on less data; {DECODE_HINT}")


def burst_at(peer: ProgramPeer) -> Burst:
    return Burst(bytes(peer.inbox[:SKIMMED_BYTES]), len(peer.inbox))


def record_burst(peer: ProgramPeer) -> Burst:
    """Add the unread bytes at `peer` to the transcript, and return them."""
    burst = burst_at(peer)
    if burst.size:
        peer.recorder.add(BytesRead(peer.name, burst.start, burst.size, f"{burst.size:,} bytes"))
    return burst


def frame_lengths(data: bytes | bytearray) -> list[int]:
    """Return the lengths of the first frames in `data`, or [] if it ends inside one of them."""
    decoder = Decoder(from_worker=False)
    lengths: list[int] = []
    decoder.feed(bytes(data))
    while len(lengths) < _MOST_FRAMES and (message := decoder.peek()):
        lengths.append(message.header)
        decoder.advance(message)
    return [] if decoder.pending and len(lengths) < _MOST_FRAMES else lengths


def what_it_did(program: Program, peer: ProgramPeer) -> str:
    """Describe what the program did instead of sending a message, as a phrase to follow "it"."""
    if peer.is_over or program.exit():
        return str(program.await_exit() or "closed the connection")
    return f"did nothing for {peer.loop.last_wait}"


def await_ending(program: Program, after: str) -> Exited:
    """Return the program's exit. Raise NoVerdictError if it does not exit in time."""
    if ending := program.await_exit():
        return ending
    waited = program.peers[0].loop.last_wait
    cause = f"{program.name} was still running {waited} after {after}, so its status is unknown"
    raise NoVerdictError(cause, SLOW_HINT, program.log())


def expect_failure(program: Program, after: str) -> None:
    """Expect the program to exit with a non-zero status, and not to crash.

    Return early if it writes a frame instead. The caller must report that frame.
    """

    def has_written() -> bool:
        return any(peer.decoder.peek() for peer in program.peers)

    ending, expected = program.await_exit(unless=has_written), f"an error after {after}"
    if has_written():
        return
    waited = program.peers[0].loop.last_wait
    if not (ending or all(peer.is_over for peer in program.peers)):
        fail(Check.END, "hang", expected, f"it is still connected after {waited}")
    if not ending:
        cause = f"after {after}, the program hung up, but gave no exit status in {waited}"
        raise NoVerdictError(cause, f"probe needs it to exit; {SLOW_HINT}", program.log())
    if program.has_crashed:
        fail(Check.ALIVE, "crash", expected, f"it {ending}")
    if not ending.status:
        fail(Check.ERROR, "wrong", expected, f"it {ending}")
    if ending.status < 0 or ending.signal is SIGABRT:
        cause = f"after {after}, the program {ending}, which may be an error or a crash"
        raise NoVerdictError(cause, "make it exit with a status after an error", program.log())


def write_in_pieces(peer: ProgramPeer, data: bytes, patience: float) -> Iterator[int]:
    """Write `data` in pieces, each once the one before was read. Yield each cut's offset."""
    # Cut inside the count, after it, inside the first value, halfway, and before the last byte.
    size = len(data)
    cuts = sorted({cut for cut in (1, 3, 4, 6, size // 2 + 1, size - 1) if 0 < cut < size})
    for start, end in zip([0, *cuts], [*cuts, size], strict=True):
        peer.write(data[start:end], f"bytes {start} to {end - 1} of {size}")
        if end < size:
            peer.await_effect(patience)
            yield end
