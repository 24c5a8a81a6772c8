"""Derives from a violation's events the facts that causes test.

A *lane* is the name of an adapter or a scripted peer in the events. A *stray* is a scripted
connection that is not a valid peer. The *control* is a replay of the same calls with peers that
behave in the simplest way: if it passes, what the case did differently is to blame.
"""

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
from conformance.scenario.model import SHORTEST_DEADLINE
from conformance.spec.rules import MAX_ELEMENTS, MAX_WORLD_SIZE

ROUNDS = ("allreduce", "aggregate")
READS = ("recv", *ROUNDS)
CALLS = ("send", *READS)
_KINDS_WITHOUT_RESULT = {"error", "hang", "crash"}
# A sketch keeps the case's deadline only if it is too long to expire in an experiment.
_DISTANT_MILLISECONDS = 10_000
_NOTABLE_PAUSE_SECONDS = 0.05

AnyEvent = TypeVar("AnyEvent", bound=Event)


class Evidence:
    """What the adapter at fault and its scripted peers did since that adapter's last join.

    `verb` is the verb of the last join or call that moves frames, and `last_verb` is the verb of
    the last request of any kind, such as `close`. `address`, `size` (of the world) and `rank` are
    the arguments of the join.
    """

    def __init__(self, violation: Violation, experiments: Experiments, rule_id: str = "") -> None:
        self.violation = violation
        self.experiments = experiments
        # `rule_id` names the case's rule. It is empty if the violation came from an experiment.
        self.rule_id = rule_id
        self.check, self.kind, self.stream = violation.check, violation.kind, violation.stream
        self.lane = _adapter_lane(violation)
        self._requests = [request for request in self.all(Request) if request.lane == self.lane]
        joins = [index for index, request in enumerate(self._requests) if request.verb in BOTH]
        since_join = self._requests[joins[-1] :] if joins else []
        self.has_deadline = any(request.verb == "timeout" for request in self._requests)
        self.last_verb = self._requests[-1].verb if self._requests else ""
        # `calls` holds the join, and then each call that moves frames.
        self.calls = [request for request in since_join if request.verb in (*BOTH, *CALLS)]
        self.verb = self.calls[-1].verb if self.calls else ""
        self.role = self.calls[0].verb if self.calls else ""
        address, *numbers = self.calls[0].arguments if self.calls else ("", 0)
        self.address = str(address)
        self.size = int(str(numbers[-1]))
        self.rank = int(str(numbers[0])) if self.role == "worker" else 0

    def all(self, kind: type[AnyEvent]) -> list[AnyEvent]:
        return [event for event in self.violation.events if isinstance(event, kind)]

    @cached_property
    def is_among_processes(self) -> bool:
        """True if the port itself played every rank, so that the case had no scripted peer."""
        verbs = {request.verb for request in self.all(Request)}
        return not self.all(Connected) and (verbs >= set(BOTH) or "pair" in verbs)

    @property
    def hold(self) -> Held | None:
        return next(reversed(self.all(Held)), None)

    @cached_property
    def needs_time_or_history(self) -> bool:
        """True if the failure followed a hold or very many calls, and the sketch alone passes."""
        has_long_past = self.hold or self.all(Elided)
        return bool(has_long_past and self.calls) and self.passes(self.sketch)

    @cached_property
    def replies(self) -> list[Reply]:
        """The replies to `calls`, in order. The last call may have no reply."""
        return [
            reply
            for reply in self.all(Reply)
            if reply.lane == self.lane
            and reply.verb in (*BOTH, *CALLS)
            and self._is_since_join(reply)
        ]

    @property
    def status(self) -> str | None:
        """The status of the reply to the last call, or None if that call has no reply."""
        return self.replies[-1].status if len(self.replies) == len(self.calls) > 0 else None

    @property
    def has_joined(self) -> bool:
        return bool(self.replies) and self.replies[0].status == "ok"

    @property
    def has_failed_before(self) -> bool:
        return any(reply.status == "error" for reply in self.replies[: len(self.calls) - 1])

    @property
    def is_not_refused(self) -> bool:
        """True if the adapter crashed, or if a call that had to fail succeeded or hung."""
        return (self.check is Check.ERROR and self.kind != "unsupported") or self.kind == "crash"

    @property
    def returned_early(self) -> bool:
        return self.check is Check.WAITING and self.kind == "wrong"

    @cached_property
    def connections(self) -> list[Traffic]:
        """The traffic of each scripted connection to the join's TCP port, oldest first."""
        from_worker = self.role == "coordinator"
        return [
            Traffic(connected.lane, self.violation.events, from_worker=from_worker)
            for connected in self.all(Connected)
            if self.address.endswith(f":{connected.port}") and self._is_since_join(connected)
        ]

    @cached_property
    def peers(self) -> dict[int, Traffic]:
        """The connections of valid peers, by peer index, in the order of connecting.

        If two connections announce the same rank, the first is the peer and the second is a stray.
        """
        if self.role == "worker":
            return dict(enumerate(self.connections[:1]))
        peers: dict[int, Traffic] = {}
        for connection in self.connections:
            if connection.rank and connection.rank < self.size:
                peers.setdefault(connection.rank - 1, connection)
        return peers

    @property
    def strays(self) -> list[Traffic]:
        return [
            connection for connection in self.connections if connection not in self.peers.values()
        ]

    @property
    def queued_positions(self) -> list[int]:
        """The position in its stream of each frame that was written ahead (see `is_queued`).

        Position 0 is a worker's first frame, written directly behind its rank.
        """
        streams = [peer.frames for peer in self.peers.values()]
        return [
            position for frames in streams for position, sent in enumerate(frames) if sent.is_queued
        ]

    @property
    def peer_index(self) -> int | None:
        """The peer index of the last call, if that call is a `send` or a `recv`."""
        return _index_of(self.calls[-1]) if self.calls else None

    def names_no_peer(self, call: Request) -> bool:
        """True if the call's peer index is out of range."""
        index = _index_of(call)
        return index is not None and index >= (1 if self.role == "worker" else self.size - 1)

    @property
    def own_array(self) -> Excerpt | None:
        """The array that was passed to the last call, if any."""
        return array_of(self.calls[-1]) if self.calls else None

    @cached_property
    def history(self) -> list[tuple[PlainCall, dict[int, SentMessage | None]]]:
        """Each call after the join, paired with the frames that it must read, by peer index.

        A frame that the peer has not begun to write is None. Calls with a peer index out of range
        are left out.
        """
        unread = {index: iter(peer.frames) for index, peer in self.peers.items()}
        history = []
        for call in self.calls[1:]:
            if self.names_no_peer(call):
                continue
            index, array = _index_of(call), array_of(call)
            readers = [peer for peer in unread if call.verb in READS and index in (None, peer)]
            due = {peer: next(unread[peer], None) for peer in readers}
            counts = [sent.header for sent in due.values() if sent and sent.header is not None]
            # A `recv` takes its length from the peer's count. If that count is missing or too
            # large, any short length will do.
            legal_count = next((count for count in counts if count <= MAX_ELEMENTS), 3)
            length = array.length if array else legal_count
            history.append((PlainCall(call.verb, length, index or 0), due))
        return history

    @property
    def due(self) -> dict[int, SentMessage | None]:
        """The frames that the last call must read, by peer index, as in `history`."""
        is_on_a_peer = self.history and not self.names_no_peer(self.calls[-1])
        return self.history[-1][1] if is_on_a_peer else {}

    @property
    def length(self) -> int:
        return self.history[-1][0].length if self.history else 0

    @property
    def has_huge_count(self) -> bool:
        return any(sent and (sent.header or 0) > MAX_ELEMENTS for sent in self.due.values())

    @property
    def has_split_frame(self) -> bool:
        """True if a frame for any of the calls was written in pieces, or only in part."""
        frames = [sent for _, due in self.history for sent in due.values() if sent]
        return any(sent.cuts or not sent.is_complete for sent in frames)

    @cached_property
    def sketch(self) -> Sketch:
        """The sketch that best reproduces the failure, with a legal world size and rank."""
        if self.last_verb == "pair" and (array := array_of(self._requests[-1])):
            return Sketch("coordinator", (PlainCall("allreduce", array.length),))
        steps = [step for step, _ in self.history]
        deadlines = [
            int(str(request.arguments[0]))
            for request in self._requests
            if request.verb == "timeout"
        ]
        deadline = deadlines[-1] if deadlines else 0
        announcements = [peer.messages[0] for peer in self.peers.values() if peer.rank]
        order = [index + 1 for index in self.peers]
        sketch = Sketch(
            self.role,
            tuple(steps),
            min(max(self.size, 1), MAX_WORLD_SIZE),
            min(max(self.rank, 1), MAX_WORLD_SIZE - 1),
            order=tuple(order) if order != sorted(order) else (),
            exact_sums=self.violation.arrays is None or self.check is Check.UNCHANGED_BUFFER,
            deadline=deadline if deadline >= _DISTANT_MILLISECONDS else 0,
            rank_cuts=next(
                (announcement.cuts for announcement in announcements if announcement.cuts), ()
            ),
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
        """True if a scripted peer expected a frame, and got only its start or nothing."""
        stream = self.stream if self.check is Check.FRAME else None
        return stream is not None and stream.expected.startswith(stream.received)

    @property
    def longest_pause(self) -> float:
        """The longest gap in seconds between the adapter's and peers' events in the last call."""
        lanes = {self.lane, *(connection.lane for connection in self.connections)}
        start = self.calls[-1].time
        end = self.replies[-1].time if self.status else float("inf")
        events = self.violation.events
        times = [
            event.time for event in events if event.lane in lanes and start <= event.time <= end
        ]
        return max((later - earlier for earlier, later in pairwise(times)), default=0.0)

    @property
    def pause_is_to_blame(self) -> bool:
        """True if the last call had a pause, which can explain a failure that the sketch lacks.

        A slow port that mishandles a split frame only now and then leaves the same events. So
        after a split frame, the port must also fail when its peer really pauses inside a frame.
        """
        if self.longest_pause < _NOTABLE_PAUSE_SECONDS:
            return False
        if not (self.has_split_frame and self.verb in READS):
            return True
        call = "{port} recv from {peer}" if self.verb == "recv" else "{port} allreduce 3 exact"
        writes = ("frame 3 exact up to byte 2", "up to byte 6", "the rest")
        pause = f"\nwait {SHORTEST_DEADLINE} s\n"
        steps = pause.join(f"{{peer}} writes {piece}" for piece in writes)
        return self.failure_in(f"{call}\n{steps}") is not None

    @property
    def control_passes(self) -> bool:
        """True if the same calls pass when the peers behave in the simplest way."""
        return self.passes(self.sketch.control())

    def passes(self, sketch: Sketch) -> bool:
        return self.experiments.play(sketch) is None

    def failure_in(self, steps: str) -> Violation | None:
        """Play scenario text with the port in the same role, and return the violation, if any."""
        return self.experiments.play_text(self.role, steps)

    def survives(self, experiment: Callable[..., None], *arguments: Any) -> bool:
        """True if `experiment(world, *arguments)` ends without a violation."""
        return self.experiments.run(self.role, experiment, *arguments) is None

    def of(self, violation: Violation) -> "Evidence":
        """Return the evidence for an experiment's violation."""
        return Evidence(violation, self.experiments)

    def resembles(self, other: Violation | None) -> bool:
        """True if the other violation's symptom is similar enough to come from the same fault."""
        if other is None or (self.check is Check.ERROR) != (other.check is Check.ERROR):
            return False
        if Check.UNCHANGED_BUFFER in (self.check, other.check):
            return self.check is other.check
        both_lack_result = {self.kind, other.kind} <= _KINDS_WITHOUT_RESULT
        both_show_bytes = self.stream and other.stream
        both_show_values = self.violation.arrays and other.arrays
        return bool(
            both_lack_result or both_show_bytes or both_show_values or self.check is other.check
        )

    def _is_since_join(self, event: Event) -> bool:
        return bool(self.calls) and event.time >= self.calls[0].time


def array_of(call: Request) -> Excerpt | None:
    return next((argument for argument in call.arguments if isinstance(argument, Excerpt)), None)


def _index_of(call: Request) -> int | None:
    return int(str(call.arguments[0])) if call.verb in ("send", "recv") else None


def _adapter_lane(violation: Violation) -> str:
    """Return the lane of the adapter that the violation is about.

    That is the adapter whose call failed, or else the adapter connected to the scripted peer that
    saw the failure, or else the adapter that got the last request.
    """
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
