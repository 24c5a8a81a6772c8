"""Defines the sketch: a failure reduced to a few numbers, from which a scenario is written.

Experiments change one number at a time and replay the sketch, to learn what the failure needs.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from conformance.scenario.steps import (
    Call,
    End,
    Join,
    NewWorld,
    Read,
    Scenario,
    Step,
    Values,
    frame_bytes,
    only,
    recv,
    send,
    writes,
)

# Different mistakes give different results at this length and in a world of this size. The length
# gives a vectorised loop both a body and a tail.
TELLING_LENGTH = 67
TELLING_SIZE = 5


@dataclass(frozen=True)
class PlainCall:
    verb: str
    length: int
    # The peer index of a `send` or `recv`. In an all-reduce, `cuts`, `surplus` and `ends_at` apply
    # to this peer's frame.
    peer: int = 0


@dataclass(frozen=True)
class Sketch:
    """A join in a world of `size` and the calls that follow, with the port in `role`."""

    role: str
    steps: tuple[PlainCall, ...] = ()
    size: int = 2
    # The port has this rank if its role is "worker".
    rank: int = 1
    # These workers connect first, and the others follow in rank order.
    order: tuple[int, ...] = ()
    # If true, rounds use values whose sums need no rounding.
    exact_sums: bool = True
    # The process joins and makes the calls this many times, each time with a new transport.
    lives: int = 1
    # The port gets a deadline of this many milliseconds, too long to expire. 0 means none.
    deadline: int = 0
    # If true, the buffers are small, and the peers read only when the port is blocked.
    stalls: bool = False
    # Each scripted worker cuts its announcement at these byte offsets.
    rank_cuts: tuple[int, ...] = ()
    # In the last call, the peer cuts its frame at the byte offsets `cuts`, adds `surplus` elements
    # (which may be negative), or ends its stream after `ends_at` bytes.
    cuts: tuple[int, ...] = ()
    surplus: int = 0
    ends_at: int | None = None

    @classmethod
    def plain(cls, role: str, verb: str | None) -> "Sketch":
        """Return a sketch of an ordinary join and two calls of `verb`, or of the join alone."""
        steps = (PlainCall(verb, TELLING_LENGTH),) * 2 if verb else ()
        return cls(role, steps, TELLING_SIZE, rank=2)

    def control(self) -> "Sketch":
        """Return the same calls with peers that behave in the simplest way."""
        return replace(self, order=(), stalls=False, rank_cuts=(), cuts=(), surplus=0, ends_at=None)

    def alone(self, length: int | None = None) -> "Sketch":
        """Return the sketch with only its last call, changed to `length` if that is given."""
        last = self.steps[-1]
        return replace(self, steps=(last if length is None else replace(last, length=length),))

    def written_out(self) -> Scenario:
        return tuple(self._steps_of_one_life()) * self.lives

    def _steps_of_one_life(self) -> Iterator[Step]:
        port = self.rank if self.role == "worker" else 0
        size = max(self.size, port + 1)
        peers = only(0) if port else range(1, size)
        yield NewWorld(size, port, self.stalls, self.deadline // 1000)
        if port == 0 and self.rank_cuts:
            for worker in peers:
                yield Join(only(worker), up_to=self.rank_cuts[0])
                yield from (writes(worker, up_to=cut) for cut in (*self.rank_cuts[1:], None))
        elif port == 0:
            yield from (Join(only(worker)) for worker in self.order if worker < size)
        if self.stalls and peers:
            yield Read(peers, "reads slowly")
        for position, call in enumerate(self.steps, 1):
            # `cuts`, `surplus` and `ends_at` apply only to the last call.
            sketch = self if position == len(self.steps) else self.control()
            yield from sketch._call(call, port, peers)
            # Only the frames of sends may pile up. The peers read a round's frames before the next
            # call.
            if self.stalls and peers and call.verb not in ("send", "recv"):
                yield from (Read(peers, "reads again"), Read(peers, "reads slowly"))

    def _call(self, call: PlainCall, port: int, peers: range) -> Iterator[Step]:
        is_exact = self.exact_sums and call.verb not in ("send", "recv")
        values = Values(call.length, "exact" if is_exact else "")
        peer = peers[min(call.peer, len(peers) - 1)] if peers else None
        if call.verb in ("allreduce", "aggregate"):
            yield Call(only(port), "allreduce" if call.verb == "allreduce" else "aggregate", values)
            yield from (writes(other, values) for other in peers if other != peer)
        elif peer is not None:
            yield send(port, peer, values) if call.verb == "send" else recv(port, peer)
        if peer is None or call.verb == "send":
            return
        frames = [replace(values, length=max(call.length + self.surplus, 0))]
        size = frame_bytes(frames[0].length)
        end = size if self.ends_at is None else min(self.ends_at, size - 1)
        for cut in sorted({cut for cut in (*self.cuts, end) if 0 < cut <= end}):
            yield writes(peer, *frames, up_to=cut if cut < size else None)
            frames = []
        if self.ends_at is not None:
            yield End(only(peer), "half-closes")
