"""Follows every TCP connection of a capture, and notices which packets the capture lacks."""

from collections import Counter
from dataclasses import dataclass, field

from conformance.model.errors import NoVerdictError
from conformance.network.capture.layers import Layers
from conformance.network.capture.reassembly import Reassembly
from conformance.network.capture.segments import (
    ACK,
    FIN,
    RST,
    SYN,
    Flow,
    Segment,
    ports_of,
    reverse,
)
from conformance.spec.decoder import HEADER_BYTES
from conformance.tools.decode import doubts
from conformance.tools.decode.conversation import Conversation
from conformance.tools.decode.port import Port
from conformance.tools.decode.streams import StreamEnding
from conformance.tools.decode.world import Allowance

MAX_CONNECTIONS = 10_000
MAX_HELD_BYTES = 2**27
# An initial sequence number below this may be a constant that a simple TCP stack always uses.
_SURELY_RANDOM = 2**24


@dataclass(slots=True)
class _Side:
    """One direction of a connection."""

    conversation: Conversation
    is_client: bool
    flow: Flow
    opened: float
    # The stream is None until this side's SYN is seen.
    stream: Reassembly | None = None
    other: "_Side" = field(init=False)


class Connections:
    def __init__(self, only_port: int | None, layers: Layers) -> None:
        self.ports: dict[int, Port] = {}
        # Both ports of each connection that began before the capture.
        self.already_open: set[int] = set()
        # The lower port of a connection in `already_open` that has a segment which looks like a
        # whole frame.
        self.open_with_frames: int | None = None
        self.refused: Counter[int] = Counter()
        self._only_port, self._layers = only_port, layers
        self._sides: dict[Flow, _Side] = {}
        # Maps a connection's initial sequence numbers and first bytes to its flow and the time of
        # those bytes. `_is_copy` recognises a connection by them.
        self._openings: dict[tuple[int, int, bytes], tuple[Flow, float]] = {}
        self._allowance = Allowance()
        self._count = self._held = 0

    def add(self, segment: Segment, time: float) -> None:
        flow, sequence, acknowledgement, flags, payload, missing = segment
        if flags & SYN:
            self._handshake(flow, sequence, acknowledgement, time, is_reply=bool(flags & ACK))
            sequence += 1
        if (side := self._sides.get(flow)) is None:
            if payload or missing:
                self._note_already_open(flow, payload)
            return
        conversation, stream = side.conversation, side.stream
        if not conversation.is_followed:
            return
        if flags & ACK and side.other.stream:
            side.other.stream.acknowledged = acknowledgement
        if stream is None:
            self._before_reply(side, flags, has_payload=bool(payload))
            return
        # The payload of a reset is diagnostic text, and not part of the stream.
        if payload and not flags & RST:
            self._deliver(side, stream, sequence, payload, time)
        size = len(payload) + missing
        # Bytes that the snap length cut off do not matter if another copy has delivered them.
        if missing and conversation.is_followed and not stream.has_reached(sequence + size):
            self._spoil(side, doubts.cut_segment(len(payload), size))
        elif flags & (FIN | RST):
            if flags & FIN:
                stream.end_at(sequence + size)
            ending = StreamEnding("reset" if flags & RST else "close", time)
            conversation.ended(ending, by_client=side.is_client)

    def finish(self) -> None:
        for flow in list(self._sides):
            self._close(flow)

    def _deliver(
        self, side: _Side, stream: Reassembly, sequence: int, data: bytes, time: float
    ) -> None:
        conversation, held = side.conversation, stream.held
        if not stream.delivered and side.is_client and self._is_copy(side, stream, data, time):
            conversation.is_followed = False
        for piece in stream.add(sequence, data):
            if not conversation.is_followed:
                break
            if side.is_client:
                conversation.client_wrote(piece, time)
            else:
                conversation.server_wrote(piece, time)
        self._held += stream.held - held
        if self._held > MAX_HELD_BYTES:
            side = max(self._sides.values(), key=_held_by)
            self._spoil(side, self._lost(side))

    def _is_copy(self, client: _Side, stream: Reassembly, data: bytes, time: float) -> bool:
        """True if the capture has this connection under other addresses too, as around NAT."""
        if not client.other.stream:
            return False
        numbers = stream.initial_sequence, client.other.stream.initial_sequence
        flow = client.flow
        first_flow, began = self._openings.setdefault((*numbers, data[:HEADER_BYTES]), (flow, time))
        # The last four bytes of a flow are its two ports.
        has_other_host = first_flow[:-4] != flow[:-4]
        if client.opened <= began:
            return has_other_host or ports_of(first_flow)[1] != ports_of(flow)[1]
        # Copies from two machines may be far apart in time, since their clocks differ. Then only
        # sequence numbers that are surely random prove a copy.
        return has_other_host and min(numbers) >= _SURELY_RANDOM

    def _handshake(
        self, flow: Flow, sequence: int, acknowledged: int, time: float, *, is_reply: bool
    ) -> None:
        from_client = reverse(flow) if is_reply else flow
        number = ports_of(from_client)[1]
        if self._only_port not in (None, number):
            return
        first = (acknowledged - 1) % 2**32 if is_reply else sequence
        client = self._sides.get(from_client)
        if not (client and client.stream and client.stream.initial_sequence == first):
            client = self._open(from_client, number, first, time)
        if is_reply and client.other.stream is None:
            client.other.stream = Reassembly(sequence)

    def _open(self, from_client: Flow, number: int, sequence: int, time: float) -> _Side:
        for flow in (from_client, reverse(from_client)):
            if flow in self._sides:
                self._close(flow)
        self._count += 1
        if self._count > MAX_CONNECTIONS:
            cause = f"it has more than the limit of {MAX_CONNECTIONS:,} TCP connections"
            hint = "give --port" if self._only_port is None else "capture fewer joins"
            raise NoVerdictError(cause, hint)
        port = self.ports.setdefault(number, Port(number, self._allowance))
        conversation = Conversation(port, from_client)
        client = _Side(conversation, True, from_client, time, Reassembly(sequence))
        server = _Side(conversation, False, reverse(from_client), time)
        client.other, server.other = server, client
        self._sides[client.flow], self._sides[server.flow] = client, server
        return client

    def _before_reply(self, server: _Side, flags: int, *, has_payload: bool) -> None:
        """Handle a packet from a server with no captured SYN: a refusal, or a sign of loss."""
        if flags & RST and server.other.stream:
            if not server.other.stream.delivered:
                # A worker that retries is refused many times, so refusals do not count towards the
                # limit on connections.
                self.refused[server.conversation.port.number] += 1
                self._count -= 1
                self._sides.pop(server.flow)
                self._sides.pop(server.other.flow, None)
        elif has_payload:
            self._spoil(server, self._lost(server))

    def _close(self, flow: Flow) -> None:
        side = self._sides.pop(flow)
        is_followed, opposite = side.conversation.is_followed, side.other.stream
        if is_followed and side.stream is None and opposite and opposite.delivered:
            self._spoil(side, doubts.one_direction(flow))
        elif is_followed and side.stream and side.stream.has_lost_bytes:
            self._spoil(side, self._lost(side))
        self._release(side)
        if reverse(flow) not in self._sides:
            side.conversation.finish()

    def _release(self, side: _Side) -> None:
        """Drop the out-of-order segments that this side holds."""
        if side.stream:
            self._held -= side.stream.held
            side.stream.drop_held()

    def _note_already_open(self, flow: Flow, payload: bytes) -> None:
        ports = ports_of(flow)
        self.already_open.update(ports)
        count = int.from_bytes(payload[:HEADER_BYTES], "little")
        if count and len(payload) == HEADER_BYTES + 4 * count:
            self.open_with_frames = min(ports)

    def _spoil(self, side: _Side, problem: NoVerdictError) -> None:
        """Stop following the connection, because the capture lacks some of its bytes."""
        if side.conversation.is_followed:
            side.conversation.spoil(problem)
        self._release(side)

    def _lost(self, side: _Side) -> NoVerdictError:
        offset = side.stream.delivered if side.stream else 0
        return doubts.lost_packets(side.flow, offset, self._layers)


def _held_by(side: _Side) -> int:
    return side.stream.held if side.stream else 0
