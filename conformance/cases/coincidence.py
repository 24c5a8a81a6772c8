"""One call amid several circumstances at once. The covering table and the machine both play it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from conformance.cases.pasts import lost_a_peer_inside_a_frame, met_a_mismatch
from conformance.harness.expect import expect_frame, setup
from conformance.harness.rank import Call
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.model.violation import Arrays
from conformance.network.buffers import BEYOND_SMALL_BUFFERS
from conformance.spec.arrays import Bits
from conformance.spec.oracle import frame, rank_order_sum

SIZES = {"empty": 0, "tiny": 3, "medium": 1_501, "large": 17_001, "huge": 270_001}
PEERS = ("first", "middle", "last")
# The simplest value of each comes first.
FACTORS = {
    "call": ("send", "recv", "allreduce"),
    "size": tuple(SIZES),
    "peer": PEERS,
    # Where the peers cut their frames. They write the pieces in turns.
    "split": ("none", "in-count", "after-count", "in-values", "before-last-byte"),
    # What else is in the write that holds the peer's frame.
    "coalesced": (
        "none",
        "small-before",
        "large-before",
        "small-after",
        "large-after",
        "part-of-count-after",
        "part-of-values-after",
    ),
    "reader": ("prompt", "slow"),
    "first": ("call", "bytes"),
    # A call with a bad peer index, or a failure of the process's previous transport.
    "error": ("none", "bad-send", "bad-recv", "old-mismatch", "old-cut-stream"),
}
_WORDS = {
    "peer": "on the {} peer",
    "split": "split {}",
    "coalesced": "in one write with a frame ({})",
    "reader": "with a {} reader",
    "first": "{} first",
    "error": "after an error ({})",
}
_FAILURES = {"old-mismatch": met_a_mismatch, "old-cut-stream": lost_a_peer_inside_a_frame}
_NEIGHBOURS = {"small": 2, "large": 17_003, "part": 5}
# How many bytes of the next frame come along.
_PARTS = {"part-of-count-after": 2, "part-of-values-after": 7}


@dataclass(frozen=True)
class Coincidence:
    call: str
    size: str
    peer: str
    split: str
    coalesced: str
    reader: str
    first: str
    error: str

    @property
    def follows_a_failure(self) -> bool:
        return self.error in _FAILURES

    def __str__(self) -> str:
        words = [_WORDS[name].format(value) for name, value in self._circumstances().items()]
        return ", ".join([f"`{self.call}` of {_length(self):,} elements", *words])

    def simplifications(self) -> list["Coincidence"]:
        smaller = FACTORS["size"][: FACTORS["size"].index(self.size)]
        simpler = [replace(self, **{name: FACTORS[name][0]}) for name in self._circumstances()]
        return simpler + [replace(self, size=size) for size in smaller if size != "empty"]

    def _circumstances(self) -> dict[str, str]:
        return {
            name: value
            for name, value in asdict(self).items()
            if name in _WORDS and value != FACTORS[name][0]
        }


def _length(it: Coincidence) -> int:
    return BEYOND_SMALL_BUFFERS if (it.size, it.reader) == ("huge", "slow") else SIZES[it.size]


def index_of_peer(scripted: ScriptedWorld, which: str) -> int:
    return (len(scripted.peers) - 1) * PEERS.index(which) // 2


def join_after(world: World, it: Coincidence, size: int) -> ScriptedWorld:
    """A new transport in the same process, after one that has failed if that is called for."""
    if it.follows_a_failure:
        with setup():
            _FAILURES[it.error](world.again(), min(SIZES[it.size], SIZES["large"]))
    world.keep_buffers_small(it.reader == "slow")
    return ScriptedWorld.join(world.again(), size)


class Play:
    """The call, with the calls that take the neighbouring frames, and then a send and a round.

    What the port writes is checked last, so that a slow reader keeps it in the port's hands.
    """

    def __init__(self, scripted: ScriptedWorld, it: Coincidence) -> None:
        self.scripted, self.rank, self.it = scripted, scripted.rank, it
        self.index = index_of_peer(scripted, it.peer)
        self.peer = scripted.peers[self.index]
        self.length = _length(it)
        self._owed: list[list[Bits]] = [[] for _ in scripted.peers]

    def run(self) -> None:
        it, scripted = self.it, self.scripted
        if it.reader == "slow":
            self.peer.stop_reading()
            if it.call == "recv":
                self._send(self.length)
        inputs = scripted.inputs(self.length)
        kind, side = it.coalesced.partition("-")[0], it.coalesced.rpartition("-")[2]
        neighbour = scripted.fresh(_NEIGHBOURS.get(kind, 0))
        before, after = ([neighbour] * (side == which) for which in ("before", "after"))
        if it.call == "allreduce" and not scripted.is_coordinator:
            withheld = self._work(inputs, before, after)
        else:
            withheld = self._call_amid_frames(inputs, before, after)
        for values in after:
            receiving = self.rank.recv(self.index)
            self.peer.write(withheld, "the rest of the next frame")
            self._finish(receiving).expect_values(values)
        self._send(self.length if it.reader == "slow" else 2)
        self.peer.resume_reading()
        self._collect()
        scripted.check_allreduce(scripted.inputs(2, exact=True))

    def _call_amid_frames(self, inputs: list[Bits], before: list[Bits], after: list[Bits]) -> bytes:
        """Every peer writes a frame. Those that the call does not take are read after it."""
        it, scripted = self.it, self.scripted
        due = [
            values if it.call == "allreduce" or index == self.index else values[:5]
            for index, values in enumerate(inputs[1:])
        ]
        starts, rests, withheld = self._pieces(due, before, after)
        if it.first == "bytes":
            self._write_in_turns(starts)
        self._make_bad_call()
        call = self.rank.recv(self.index) if before else self._start(inputs[0])
        if it.first == "call":
            scripted.world.loop.await_idle(until=call.has_replied)
            self._write_in_turns(starts)
        if before:
            self._finish(call).expect_values(before[0])
            call = self._start(inputs[0])
        if any(rests):
            scripted.world.loop.await_idle(until=call.has_replied)
            self._write_in_turns(rests)
        self._finish(call)
        if it.call == "allreduce":
            self._expect_sum(call, inputs)
            return withheld
        if it.call == "recv":
            call.expect_values(due[self.index])
        for index, values in enumerate(due):
            if (it.call, index) != ("recv", self.index):
                self._finish(self.rank.recv(index)).expect_values(values)
        return withheld

    def _work(self, inputs: list[Bits], before: list[Bits], after: list[Bits]) -> bytes:
        """A worker's round. No coordinator can send the result before it has read the frame."""
        for values in before:
            self.peer.send_frame(values)
            self._finish(self.rank.recv(0)).expect_values(values)
        self._make_bad_call()
        call = self._start(inputs[0])
        if self.it.reader == "slow":
            self.scripted.world.loop.await_idle(until=call.has_replied)
            self.peer.resume_reading()
        expect_frame(self.peer, inputs[0], during=call)
        starts, rests, withheld = self._pieces([rank_order_sum(inputs)], [], after)
        self._write_in_turns(starts)
        self._write_in_turns(rests)
        if self.it.reader == "slow":
            self.peer.stop_reading()
        self._expect_sum(call, inputs)
        return withheld

    def _pieces(
        self, due: Sequence[Bits], before: list[Bits], after: list[Bits]
    ) -> tuple[list[bytes], list[bytes], bytes]:
        """Each peer's first write and its second, and what our peer keeps for a later call."""
        starts, rests = [], []
        for values in due:
            data = frame(values)
            cuts = {"in-count": 2, "after-count": 4, "in-values": len(data) // 8 * 4 + 1}
            cut = len(data) - 1 if self.it.split == "before-last-byte" else cuts.get(self.it.split)
            starts.append(data[:cut])
            rests.append(data[cut:] if cut else b"")
        starts[self.index] = b"".join(map(frame, before)) + starts[self.index]
        following = b"".join(map(frame, after))
        kept = _PARTS.get(self.it.coalesced, len(following))
        (rests if rests[self.index] else starts)[self.index] += following[:kept]
        return starts, rests, following[kept:]

    def _write_in_turns(self, pieces: list[bytes]) -> None:
        """The last peer goes first, and the port may read each piece before the next comes."""
        for peer, piece in reversed(list(zip(self.scripted.peers, pieces, strict=True))):
            if piece:
                peer.write(piece, f"{len(piece):,} bytes")
                peer.settle(0)

    def _make_bad_call(self) -> None:
        beyond = len(self.scripted.peers)
        if self.it.error == "bad-send":
            self.rank.send(beyond, self.scripted.fresh(self.length)).expect_error()
        elif self.it.error == "bad-recv":
            self.rank.recv(beyond).expect_error()

    def _start(self, own: Bits) -> Call:
        if self.it.call == "recv":
            return self.rank.recv(self.index)
        if self.it.call == "allreduce":
            return self.rank.allreduce(own)
        self._owed[self.index].append(own)
        return self.rank.send(self.index, own)

    def _send(self, length: int) -> None:
        self._owed[self.index].append(self.scripted.fresh(length))
        self._finish(self.rank.send(self.index, self._owed[self.index][-1]))

    def _finish(self, call: Call) -> Call:
        self.peer.sip_until(call.has_replied)
        call.expect_ok()
        return call

    def _expect_sum(self, call: Call, inputs: list[Bits]) -> None:
        total = rank_order_sum(inputs)
        addends = tuple(inputs) if self.scripted.is_coordinator else ()
        call.compare(Arrays(total, call.values(), addends), any_nan=True)
        for owed in self._owed if self.scripted.is_coordinator else []:
            owed.append(total)

    def _collect(self) -> None:
        for peer, frames in zip(self.scripted.peers, self._owed, strict=True):
            for values in frames:
                expect_frame(peer, values)
