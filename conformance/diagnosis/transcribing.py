"""Turns the events of a failed hand-written case into scenarios, for --save-failures.

These *drafts* are guesses. Only a replay can tell whether a draft reproduces the failure.
"""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from conformance.diagnosis.evidence import CALLS, Evidence, array_of
from conformance.model import events
from conformance.model.case import BOTH
from conformance.scenario import steps
from conformance.scenario.editing import compact, repaired, rewritten
from conformance.scenario.long_lives import LongLife
from conformance.scenario.parsing import LONGEST_WAIT
from conformance.scenario.steps import Ending, Scenario, Step, Values, only
from conformance.spec.arrays import Bits, floats
from conformance.spec.oracle import payload_values
from conformance.spec.rules import MAX_ELEMENTS, MAX_WORLD_SIZE

# Given an array's first elements and its length, a `Describe` returns the values for a scenario.
Describe = Callable[[Bits, int], Values]

_ENDINGS: dict[str, Ending] = {"half-close": "half-closes", "close": "closes", "reset": "resets"}
_NOTABLE_PAUSE_SECONDS = 0.04
_LONGEST_LITERAL = 130


def drafts_of(evidence: Evidence) -> Iterator[Scenario]:
    """Return the distinct drafts that the protocol's model accepts, the simplest first."""
    drafts = (repaired(compact(guess)) for guess in _guesses(evidence) if guess)
    return iter(dict.fromkeys(filter(None, drafts)))


def _guesses(evidence: Evidence) -> Iterator[Scenario]:
    if not evidence.sketch.role:
        return
    if evidence.is_among_processes:
        yield from (replace(evidence.sketch, role=role).written_out() for role in BOTH)
        return
    if not 0 < evidence.size <= MAX_WORLD_SIZE or evidence.has_huge_count:
        return
    plain = tuple(_Transcriber(evidence, lambda start, length: Values(length)).steps())
    yield plain
    yield rewritten(plain, _slow_instead_of_stalled)
    yield tuple(_Transcriber(evidence, _similar_values).steps())
    yield tuple(_Transcriber(evidence, _literal_values).steps())
    if any(event.lane == evidence.lane for event in evidence.all(events.Reused)):
        yield plain * 2
        yield (steps.Repeat(200, plain),)
    if evidence.verb in CALLS and evidence.all(events.Elided):
        past = evidence.all(events.Elided)[-1]
        length = past.size // max(past.calls, 1) // 4
        yield LongLife(evidence.verb, evidence.role).scenario(2 * past.calls, (length,))


def _slow_instead_of_stalled(step: Step) -> Step:
    if isinstance(step, steps.Read) and step.how == "stops reading":
        return replace(step, how="reads slowly")
    return step


def _similar_values(start: Bits, length: int) -> Values:
    """Return a short array exactly, and for a long array generated values of the same kind."""
    if length == len(start) <= _LONGEST_LITERAL:
        return _literal_values(start, length)
    if not start.any():
        return Values(length, "zeros")
    sizes = np.abs(floats(start))
    is_ordinary = ((sizes > 1e-30) & (sizes < 1e30)).all()
    return Values(length, "" if is_ordinary else "edges", zlib.crc32(start.tobytes()) % 1000)


def _literal_values(start: Bits, length: int) -> Values:
    """Return the exact values, cut to the number of elements that an event keeps."""
    literal = np.resize(start, min(length, events.KEPT_ELEMENTS))
    return Values(len(literal), literal=tuple(literal.tolist()))


class _Transcriber:
    """Turns each event since the join into a step of a scenario."""

    def __init__(self, evidence: Evidence, describe: Describe) -> None:
        self._evidence, self._describe, self._port = evidence, describe, evidence.rank
        self._peers = only(0) if self._port else range(1, evidence.size)
        self._ranks = {peer.lane: self._peers[index] for index, peer in evidence.peers.items()}
        self._announces: dict[str, int] = {}
        free = [rank for rank in self._peers if rank not in self._ranks.values()]
        for stray, rank in zip(evidence.strays, free, strict=False):
            if stray.rank in (0, evidence.size, evidence.size + 1):
                self._ranks[stray.lane], self._announces[stray.lane] = rank, stray.rank or 0
        self._writes = {lane: self._writes_of(lane) for lane in self._ranks}

    def steps(self) -> Iterator[Step]:
        evidence = self._evidence
        yield steps.NewWorld(
            evidence.size, self._port, has_small_buffers=bool(evidence.all(events.Stalled))
        )
        last = evidence.calls[0].time
        for event in evidence.violation.events:
            if event.time > evidence.calls[0].time and event.lane in (evidence.lane, *self._ranks):
                if (pause := event.time - last) >= _NOTABLE_PAUSE_SECONDS:
                    yield steps.Wait(min(round(pause + 0.1, 1), LONGEST_WAIT))
                last = event.time
                yield from self._steps_of(event)

    def _steps_of(self, event: events.Event) -> Iterator[Step]:
        peer = only(self._ranks.get(event.lane, self._port))
        match event:
            case events.Request(verb="close"):
                yield steps.close(self._port)
            case events.Request() if event.verb in CALLS:
                yield self._call(event)
            case events.Connected() if not self._port:
                yield steps.Join(peer, self._announces.get(event.lane), up_to=0)
            case events.BytesWritten():
                yield next(self._writes[event.lane], steps.Wait())
            case events.Stalled():
                yield steps.Read(peer, "stops reading" if event.is_stalled else "reads again")
            case events.Ended() if event.how in _ENDINGS:
                yield steps.End(peer, _ENDINGS[event.how])
            case events.Settled():
                yield steps.Wait()
            case events.Interrupted():
                yield steps.Stop(peer)

    def _call(self, request: events.Request) -> Step:
        array = array_of(request)
        values = self._describe(array.start, array.length) if array else None
        if request.verb not in ("send", "recv"):
            verb: steps.Verb = "allreduce" if request.verb == "allreduce" else "aggregate"
            return steps.Call(only(self._port), verb, values)
        index = int(str(request.arguments[0]))
        if index >= len(self._peers):
            return steps.bad_call(self._port, index, values)
        peer = self._peers[index]
        return steps.send(self._port, peer, values) if values else steps.recv(self._port, peer)

    def _writes_of(self, lane: str) -> Iterator[Step]:
        """Yield a step for each write of a scripted peer.

        The writes are joined first, because a frame's count may be completed by a later write.
        """
        pieces = [event for event in self._evidence.all(events.BytesWritten) if event.lane == lane]
        # An event keeps only the start of a long write. The padding reads as an impossibly large
        # count, which is replaced below.
        data = b"".join(piece.data.ljust(piece.size, b"\x3f") for piece in pieces)
        start = written = 0
        # A scripted worker's first frame comes after the four bytes of its rank.
        end = 0 if self._port else 4
        for piece in pieces:
            written += piece.size
            frames = []
            while end < written:
                count = int.from_bytes(data[end : end + 4], "little")
                if count > MAX_ELEMENTS:
                    count = min(max((written - end - 1) // 4, 0), MAX_ELEMENTS)
                start, end = end, end + steps.frame_bytes(count)
                known = data[start + 4 : min(end, start + events.KEPT_BYTES)]
                frames.append(self._describe(payload_values(known[: len(known) // 4 * 4]), count))
            up_to = written - start if written < end else None
            yield steps.writes(self._ranks[lane], *frames, up_to=up_to)
