"""Builds the scenarios of `stream.combined`: one call under several circumstances at once.

A `Coincidence` is one row of a covering table, with a value for each of the `FACTORS`.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from conformance.network.buffers import BEYOND_SMALL_BUFFERS
from conformance.scenario.steps import (
    End,
    NewWorld,
    Read,
    Scenario,
    Step,
    Values,
    Wait,
    allreduce,
    bad_call,
    call_of,
    frame_bytes,
    only,
    recv,
    send,
    writes,
)

SIZES = {"empty": 0, "tiny": 3, "medium": 1_501, "large": 17_001, "huge": 270_001}
PEERS = ("first", "middle", "last")
# The first value of each factor is its simplest.
FACTORS = {
    "call": ("send", "recv", "allreduce"),
    "size": tuple(SIZES),
    "peer": PEERS,
    # The peers cut their frames here, and take turns to write the pieces.
    "split": ("none", "in-count", "after-count", "in-values", "before-last-byte"),
    # Another frame, or its start, may come in the same write as the peer's frame.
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
    # Either the port's call or the peers' bytes come first.
    "first": ("call", "bytes"),
    # An earlier error is a call with a bad peer index, or a failure of the previous transport.
    "error": ("none", "bad-send", "bad-recv", "old-mismatch", "old-cut-stream"),
}
_DESCRIPTIONS = {
    "peer": "on the {} peer",
    "split": "split {}",
    "coalesced": "in one write with a frame ({})",
    "reader": "with a {} reader",
    "first": "{} first",
    "error": "after an error ({})",
}
_NEIGHBOUR_LENGTHS = {"small": 2, "large": 17_003, "part": 5}
_BYTES_OF_NEXT_FRAME = {"part-of-count-after": 2, "part-of-values-after": 7}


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
    def length(self) -> int:
        is_blocking = (self.size, self.reader) == ("huge", "slow")
        return BEYOND_SMALL_BUFFERS if is_blocking else SIZES[self.size]

    def __str__(self) -> str:
        words = [_DESCRIPTIONS[name].format(value) for name, value in self._circumstances().items()]
        return ", ".join([f"`{self.call}` of {self.length:,} elements", *words])

    def simplifications(self) -> list["Coincidence"]:
        """Return the rows that lack one of this row's circumstances, or have a smaller frame."""
        smaller = FACTORS["size"][: FACTORS["size"].index(self.size)]
        simpler = [replace(self, **{name: FACTORS[name][0]}) for name in self._circumstances()]
        return simpler + [replace(self, size=size) for size in smaller if size != "empty"]

    def _circumstances(self) -> dict[str, str]:
        return {
            name: value
            for name, value in asdict(self).items()
            if name in _DESCRIPTIONS and value != FACTORS[name][0]
        }


@dataclass(frozen=True)
class Cast:
    """A world's size, the rank of the port, and the ranks of the port's peers."""

    size: int
    port: int
    peers: range

    @classmethod
    def of(cls, role: str, size: int) -> "Cast":
        return (
            cls(size, 0, range(1, size)) if role == "coordinator" else cls(size, size - 1, only(0))
        )

    def peer(self, position: str) -> int:
        """Return the rank of the "first", "middle" or "last" peer."""
        return self.peers[(len(self.peers) - 1) * PEERS.index(position) // 2]

    def world(self, *, has_small_buffers: bool = False) -> NewWorld:
        return NewWorld(self.size, self.port, has_small_buffers)

    def round(self, values: Values, *, without: int | None = None) -> list[Step]:
        """Return the steps of an all-reduce in which every peer but `without` writes its frame."""
        frames = [writes(peer, values) for peer in self.peers if peer != without]
        return [allreduce(self.port, values), *frames]


def scenario_of(role: str, row: Coincidence) -> Scenario:
    cast = Cast.of(role, 4)
    world = cast.world(has_small_buffers=row.reader == "slow")
    return (*_failed_world(role, row), world, *steps_of(cast, row))


def _failed_world(role: str, row: Coincidence) -> Iterator[Step]:
    """Yield an earlier world whose round fails, if the row asks for one."""
    if not row.error.startswith("old-"):
        return
    cast, length = Cast.of(role, 3), min(SIZES[row.size], SIZES["large"])
    culprit = cast.peers[-1]
    yield cast.world()
    yield from cast.round(Values(length), without=culprit)
    if row.error == "old-mismatch":
        yield writes(culprit, Values(length + 1))
        return
    if length:
        yield writes(culprit, Values(length), up_to=2 * length)
    yield End(only(culprit), "closes")


def steps_of(cast: Cast, row: Coincidence) -> Iterator[Step]:
    """Yield the row's call, the calls that read the other frames, and a last send and round."""
    port, peer, values = cast.port, cast.peer(row.peer), Values(row.length)
    is_slow = row.reader == "slow"
    if is_slow:
        yield Read(only(peer), "reads slowly")
    if is_slow and row.call == "recv":
        yield send(port, peer, values)
    if row.call == "allreduce" and port != 0:
        yield from _worker_round(cast, row)
    else:
        yield from _call_amid_frames(cast, row)
    if row.coalesced.endswith("after"):
        yield recv(port, peer)
    if row.coalesced in _BYTES_OF_NEXT_FRAME:
        yield writes(peer)
    # With a slow reader the port may still hold earlier frames, which this send must not spoil.
    yield send(port, peer, values if is_slow else Values(2))
    if is_slow:
        yield Read(only(peer), "reads again")
    yield from cast.round(Values(2, "exact"))


def _call_amid_frames(cast: Cast, row: Coincidence) -> Iterator[Step]:
    """Yield the call while every peer writes a frame, and then a `recv` of each frame left."""
    port, peer, values = cast.port, cast.peer(row.peer), Values(row.length)
    call, before = call_of(row.call, port, peer, values), _neighbours(row, "before")
    starts: list[Step] = []
    rests: list[Step] = []
    for other in reversed(cast.peers):
        if other == peer:
            start, *rest = _pieces(row, peer, values, before, _neighbours(row, "after"))
        else:
            share = values if row.call == "allreduce" else Values(min(row.length, 5))
            start, *rest = _pieces(row, other, share, [], [])
        starts.append(start)
        rests += rest
    if row.first == "bytes":
        yield from [*starts, Wait()]
    yield from _bad_calls(cast, row)
    yield recv(port, peer) if before else call
    if row.first == "call":
        yield from starts
    if before:
        yield call
    yield from rests
    if row.call != "allreduce":
        for other in cast.peers:
            if (row.call, other) != ("recv", peer):
                yield recv(port, other)


def _worker_round(cast: Cast, row: Coincidence) -> Iterator[Step]:
    """Yield a worker's all-reduce. Its result can come only after the peer has read its frame."""
    for earlier in _neighbours(row, "before"):
        yield from [writes(0, earlier), recv(cast.port, 0)]
    yield from _bad_calls(cast, row)
    yield allreduce(cast.port, Values(row.length))
    if row.reader == "slow":
        yield Read(only(0), "reads again")
    yield from _pieces(row, 0, Values(row.length), [], _neighbours(row, "after"))
    if row.reader == "slow":
        yield Read(only(0), "reads slowly")


def _neighbours(row: Coincidence, side: str) -> list[Values]:
    """Return the frame that shares a write with the main frame on this side, if there is one."""
    kind = row.coalesced.partition("-")[0]
    return [Values(_NEIGHBOUR_LENGTHS[kind])] if row.coalesced.endswith(side) else []


def _pieces(
    row: Coincidence, peer: int, values: Values, before: list[Values], after: list[Values]
) -> list[Step]:
    """Return one or two writes that hold a frame and its neighbours, cut as the row says."""
    size = frame_bytes(values.length)
    part = _BYTES_OF_NEXT_FRAME.get(row.coalesced) if after else None
    cuts = {"in-count": 2, "after-count": 4, "in-values": size // 8 * 4 + 1}
    cut = size - 1 if row.split == "before-last-byte" else cuts.get(row.split, size)
    if cut >= size:
        return [writes(peer, *before, values, *after, up_to=part)]
    return [writes(peer, *before, values, up_to=cut), writes(peer, *after, up_to=part)]


def _bad_calls(cast: Cast, row: Coincidence) -> Iterator[Step]:
    if row.error.startswith("bad-"):
        values = Values(row.length) if row.error == "bad-send" else None
        yield bad_call(cast.port, len(cast.peers), values)
