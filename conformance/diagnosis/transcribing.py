"""Scenarios that may show the failure of a hand-written case, worked out from its events.

They are guesses. Only a replay can tell whether one of them is right.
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

# From the start of an array and its length.
Describe = Callable[[Bits, int], Values]

_ENDINGS: dict[str, Ending] = {"half-close": "half-closes", "close": "closes", "reset": "resets"}
_NOTABLE_PAUSE_SECONDS = 0.04
_LONGEST_LITERAL = 130


def drafts_of(e: Evidence) -> Iterator[Scenario]:
    """The simplest first. The model accepts each."""
    drafts = (repaired(compact(guess)) for guess in _guesses(e) if guess)
    return iter(dict.fromkeys(filter(None, drafts)))


def _guesses(e: Evidence) -> Iterator[Scenario]:
    if not e.sketch.role:
        return
    if e.is_among_processes:
        yield from (replace(e.sketch, role=role).written_out() for role in BOTH)
        return
    if not 0 < e.size <= MAX_WORLD_SIZE or e.has_huge_count:
        return
    plain = tuple(_Transcriber(e, lambda start, length: Values(length)).steps())
    yield plain
    yield rewritten(plain, _sipping)
    yield tuple(_Transcriber(e, _faithful).steps())
    yield tuple(_Transcriber(e, _spelt_out).steps())
    if any(event.lane == e.lane for event in e.all(events.Reused)):
        yield plain * 2
        yield (steps.Repeat(200, plain),)
    if e.verb in CALLS and e.all(events.Elided):
        past = e.all(events.Elided)[-1]
        length = past.size // max(past.calls, 1) // 4
        yield LongLife(e.verb, e.role).scenario(2 * past.calls, (length,))


def _sipping(step: Step) -> Step:
    if isinstance(step, steps.Read) and step.how == "stops reading":
        return replace(step, how="reads slowly")
    return step


def _faithful(start: Bits, length: int) -> Values:
    if length == len(start) <= _LONGEST_LITERAL:
        return _spelt_out(start, length)
    if not start.any():
        return Values(length, "zeros")
    sizes = np.abs(floats(start))
    is_ordinary = ((sizes > 1e-30) & (sizes < 1e30)).all()
    return Values(length, "" if is_ordinary else "edges", zlib.crc32(start.tobytes()) % 1000)


def _spelt_out(start: Bits, length: int) -> Values:
    """A long array is cut to the start that its event has kept."""
    literal = np.resize(start, min(length, events.KEPT_ELEMENTS))
    return Values(len(literal), literal=tuple(literal.tolist()))


class _Transcriber:
    def __init__(self, evidence: Evidence, describe: Describe) -> None:
        self._e, self._describe, self._port = evidence, describe, evidence.number
        self._peers = only(0) if self._port else range(1, evidence.size)
        self._ranks = {peer.lane: self._peers[index] for index, peer in evidence.peers.items()}
        self._announces: dict[str, int] = {}
        free = [rank for rank in self._peers if rank not in self._ranks.values()]
        for stray, rank in zip(evidence.strays, free, strict=False):
            if stray.rank in (0, evidence.size, evidence.size + 1):
                self._ranks[stray.lane], self._announces[stray.lane] = rank, stray.rank or 0
        self._writes = {lane: self._writes_of(lane) for lane in self._ranks}

    def steps(self) -> Iterator[Step]:
        e = self._e
        yield steps.NewWorld(e.size, self._port, has_small_buffers=bool(e.all(events.Stalled)))
        last = e.calls[0].time
        for event in e.violation.events:
            if event.time > e.calls[0].time and event.lane in (e.lane, *self._ranks):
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
        """A step for each write. A frame's length may show only in a later write."""
        pieces = [event for event in self._e.all(events.BytesWritten) if event.lane == lane]
        # An event has only the start of a long write. These bytes read as no possible count.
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
