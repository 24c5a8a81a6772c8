"""The facts that follow from a violation's events, in the terms that causes are tested in."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeVar

from conformance.diagnosis.experiments import Experiments
from conformance.diagnosis.sketch import PlainCall, Sketch
from conformance.diagnosis.traffic import SentMessage, Traffic
from conformance.model.case import BOTH
from conformance.model.events import Connected, Elided, Event, Excerpt, Held, Reply, Request
from conformance.model.violation import Check, Violation
from conformance.spec.rules import MAX_ELEMENTS, MAX_WORLD_SIZE

ROUNDS = ("allreduce", "aggregate")
READS = ("recv", *ROUNDS)
CALLS = ("send", *READS)
_STOPPED = ("error", "hang", "crash")
_DISTANT_MILLISECONDS = 10_000

AnyEvent = TypeVar("AnyEvent", bound=Event)


class Evidence:
    """About the adapter that the violation concerns, since its last join."""

    def __init__(self, violation: Violation, experiments: Experiments, rule_id: str = "") -> None:
        self.violation = violation
        self.experiments = experiments
        # The rule of the case; empty for an experiment's violation.
        self.rule_id = rule_id
        self.check, self.kind, self.stream = violation.check, violation.kind, violation.stream
        self.lane = _subject(violation)
        self._requests = [request for request in self.all(Request) if request.lane == self.lane]
        joins = [index for index, request in enumerate(self._requests) if request.verb in BOTH]
        since_join = self._requests[joins[-1] :] if joins else []
        self.has_deadline = any(request.verb == "timeout" for request in self._requests)
        self.last_verb = self._requests[-1].verb if self._requests else ""
        # The join, and the calls that move frames.
        self.calls = [request for request in since_join if request.verb in (*BOTH, *CALLS)]
        self.verb = self.calls[-1].verb if self.calls else ""
        self.role = self.calls[0].verb if self.calls else ""
        address, *numbers = self.calls[0].arguments if self.calls else ("", 0)
        self.address = str(address)
        self.size = int(str(numbers[-1]))
        self.number = int(str(numbers[0])) if self.role == "worker" else 0

    def all(self, kind: type[AnyEvent]) -> list[AnyEvent]:
        return [event for event in self.violation.events if isinstance(event, kind)]

    @cached_property
    def is_among_processes(self) -> bool:
        """Whether the port's own code played every rank, so that there was no scripted peer."""
        verbs = {it.verb for it in self.all(Request)}
        return not self.all(Connected) and (verbs >= set(BOTH) or "pair" in verbs)

    @property
    def hold(self) -> Held | None:
        return next(reversed(self.all(Held)), None)

    @cached_property
    def needs_time_or_history(self) -> bool:
        """Whether the failure came after a hold or a long life, and its calls pass without."""
        has_long_past = self.hold or self.all(Elided)
        return bool(has_long_past and self.calls) and self.passes(self.sketch)

    @cached_property
    def replies(self) -> list[Reply]:
        """To `calls`, of which the last may have none."""
        return [
            it
            for it in self.all(Reply)
            if it.lane == self.lane and it.verb in (*BOTH, *CALLS) and self._is_since_join(it)
        ]

    @property
    def status(self) -> str | None:
        """Of the reply to the last call."""
        return self.replies[-1].status if len(self.replies) == len(self.calls) > 0 else None

    @property
    def has_joined(self) -> bool:
        return bool(self.replies) and self.replies[0].status == "ok"

    @property
    def has_failed_before(self) -> bool:
        return any(it.status == "error" for it in self.replies[: len(self.calls) - 1])

    @property
    def is_not_refused(self) -> bool:
        """An error was due or would have done, and there was a success, a hang or a crash."""
        return (self.check is Check.ERROR and self.kind != "unsupported") or self.kind == "crash"

    @property
    def returned_early(self) -> bool:
        return self.check is Check.WAITING and self.kind == "wrong"

    @cached_property
    def connections(self) -> list[Traffic]:
        """Of every scripted peer on the adapter's port, in the order of connecting."""
        from_worker = self.role == "coordinator"
        return [
            Traffic(it.lane, self.violation.events, from_worker=from_worker)
            for it in self.all(Connected)
            if self.address.endswith(f":{it.port}") and self._is_since_join(it)
        ]

    @cached_property
    def peers(self) -> dict[int, Traffic]:
        """The connections that have a right to a peer index, by that index."""
        if self.role == "worker":
            return dict(enumerate(self.connections[:1]))
        peers: dict[int, Traffic] = {}
        for it in self.connections:
            if it.rank and it.rank < self.size:
                peers.setdefault(it.rank - 1, it)
        return peers

    @property
    def strays(self) -> list[Traffic]:
        return [it for it in self.connections if it not in self.peers.values()]

    @property
    def queued(self) -> list[int]:
        """The places in their streams of the frames that were written behind an unread message."""
        streams = [peer.frames for peer in self.peers.values()]
        return [
            position for frames in streams for position, sent in enumerate(frames) if sent.is_queued
        ]

    @property
    def index(self) -> int | None:
        """The peer index of the last call."""
        return _index_of(self.calls[-1]) if self.calls else None

    def names_no_peer(self, call: Request) -> bool:
        index = _index_of(call)
        return index is not None and index >= (1 if self.role == "worker" else self.size - 1)

    @property
    def own(self) -> Excerpt | None:
        """The array that the last call was given."""
        return array_of(self.calls[-1]) if self.calls else None

    @cached_property
    def history(self) -> list[tuple[PlainCall, dict[int, SentMessage | None]]]:
        """Each call on a real peer, with the frame that each peer owes it, if that is written."""
        unread = {index: iter(peer.frames) for index, peer in self.peers.items()}
        history = []
        for call in self.calls[1:]:
            if self.names_no_peer(call):
                continue
            index, array = _index_of(call), array_of(call)
            readers = [it for it in unread if call.verb in READS and index in (None, it)]
            due = {it: next(unread[it], None) for it in readers}
            counts = [it.header for it in due.values() if it and it.header is not None]
            length = (
                array.length
                if array
                else next((count for count in counts if count <= MAX_ELEMENTS), 3)
            )
            history.append((PlainCall(call.verb, length, index or 0), due))
        return history

    @property
    def due(self) -> dict[int, SentMessage | None]:
        """What each peer owes the last call."""
        is_on_a_peer = self.history and not self.names_no_peer(self.calls[-1])
        return self.history[-1][1] if is_on_a_peer else {}

    @property
    def length(self) -> int:
        return self.history[-1][0].length if self.history else 0

    @property
    def has_huge_count(self) -> bool:
        return any(it and (it.header or 0) > MAX_ELEMENTS for it in self.due.values())

    @property
    def has_split_frame(self) -> bool:
        """True if a frame for any of the calls was written in pieces, or only in part."""
        frames = [sent for _, due in self.history for sent in due.values() if sent]
        return any(sent.cuts or not sent.is_complete for sent in frames)

    @cached_property
    def sketch(self) -> Sketch:
        """The failure as nearly as a sketch can give it, within the range that must work."""
        if self.last_verb == "pair" and (array := array_of(self._requests[-1])):
            return Sketch("coordinator", (PlainCall("allreduce", array.length),))
        steps = [step for step, _ in self.history]
        deadlines = [int(str(it.arguments[0])) for it in self._requests if it.verb == "timeout"]
        deadline = deadlines[-1] if deadlines else 0
        announcements = [it.messages[0] for it in self.peers.values() if it.rank]
        order = [index + 1 for index in self.peers]
        sketch = Sketch(
            self.role,
            tuple(steps),
            min(max(self.size, 1), MAX_WORLD_SIZE),
            min(max(self.number, 1), MAX_WORLD_SIZE - 1),
            order=tuple(order) if order != sorted(order) else (),
            exact_sums=self.violation.arrays is None or self.check is Check.UNCHANGED_BUFFER,
            deadline=deadline if deadline >= _DISTANT_MILLISECONDS else 0,
            rank_cuts=next((it.cuts for it in announcements if it.cuts), ()),
        )
        if self.has_huge_count:
            return sketch
        for index, sent in self.due.items():
            at_peer = replace(sketch, steps=(*steps[:-1], replace(steps[-1], peer=index)))
            if sent and sent.header not in (None, self.length):
                return replace(at_peer, surplus=(sent.header or 0) - self.length)
            if self.peers[index].hung_up and not (sent and sent.is_complete):
                return replace(at_peer, ends_at=sent.size if sent else 0)
            if sent and sent.cuts:
                return replace(at_peer, cuts=sent.cuts)
        return sketch

    @property
    def is_cut_short(self) -> bool:
        """A scripted peer has the start of the right frame, or nothing, and no more."""
        stream = self.stream if self.check is Check.FRAME else None
        return stream is not None and stream.expected.startswith(stream.received)

    @property
    def longest_pause(self) -> float:
        """The longest time in which nothing happened to the adapter during its last call."""
        lanes = {self.lane, *(it.lane for it in self.connections)}
        start = self.calls[-1].time
        end = self.replies[-1].time if self.status else float("inf")
        events = self.violation.events
        times = [it.time for it in events if it.lane in lanes and start <= it.time <= end]
        return max((later - earlier for earlier, later in pairwise(times)), default=0.0)

    @property
    def control_passes(self) -> bool:
        """Whether the same calls work with simple peers, so that the difference is to blame."""
        return self.passes(self.sketch.control())

    def passes(self, sketch: Sketch) -> bool:
        return self.experiments.play(sketch) is None

    def failure_in(self, steps: str) -> Violation | None:
        return self.experiments.play_text(self.role, steps)

    def survives(self, experiment: Callable[..., None], *arguments: Any) -> bool:
        return self.experiments.run(self.role, experiment, *arguments) is None

    def of(self, violation: Violation) -> "Evidence":
        return Evidence(violation, self.experiments)

    def resembles(self, other: Violation | None) -> bool:
        """Whether another violation can be the same fault, to judge by its symptom."""
        if other is None or (self.check is Check.ERROR) != (other.check is Check.ERROR):
            return False
        if Check.UNCHANGED_BUFFER in (self.check, other.check):
            return self.check is other.check
        both_stop = self.kind in _STOPPED and other.kind in _STOPPED
        both_show_bytes = self.stream and other.stream
        both_show_values = self.violation.arrays and other.arrays
        return bool(both_stop or both_show_bytes or both_show_values or self.check is other.check)

    def _is_since_join(self, event: Event) -> bool:
        return bool(self.calls) and event.time >= self.calls[0].time


def array_of(call: Request) -> Excerpt | None:
    return next((it for it in call.arguments if isinstance(it, Excerpt)), None)


def _index_of(call: Request) -> int | None:
    return int(str(call.arguments[0])) if call.verb in ("send", "recv") else None


def _subject(violation: Violation) -> str:
    """The adapter whose call failed, or that the scripted peer is joined to, or else the last."""
    if violation.call:
        return violation.call.lane
    lane, peer = "", violation.stream and violation.stream.peer
    joined_on: dict[str, str] = {}
    for event in violation.events:
        if isinstance(event, Request):
            lane = event.lane
            if event.verb in BOTH:
                joined_on[str(event.arguments[0]).rpartition(":")[2]] = lane
        elif isinstance(event, Connected) and event.lane == peer:
            return joined_on.get(str(event.port), lane)
    return lane
