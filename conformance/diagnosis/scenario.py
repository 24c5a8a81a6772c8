"""A failure reduced to a few numbers, so that it can be played again with one of them changed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby

from conformance.harness.expect import expect_frame
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.spec.oracle import frame

# Long enough for a vector loop to have a body and a tail, and for mistakes to look different.
TELLING_LENGTH = 67
TELLING_SIZE = 5


@dataclass(frozen=True)
class Step:
    verb: str
    length: int
    # For an all-reduce, the peer whose frame the scenario cuts or spoils.
    peer: int = 0


@dataclass(frozen=True)
class Scenario:
    role: str
    steps: tuple[Step, ...] = ()
    size: int = 2
    # The rank of a worker.
    number: int = 1
    # The workers that connect first; the others follow in rank order.
    order: tuple[int, ...] = ()
    exact_sums: bool = True
    # How many transports the process makes, one after the other.
    lives: int = 1
    # In milliseconds, if the port was given one that is too distant to pass.
    deadline: int = 0
    # Whether the buffers are small, and the peers read only when the port can go no further.
    stalls: bool = False
    rank_cuts: tuple[int, ...] = ()
    # What the peer does to the last step's frame: cuts it, lengthens it, or ends it early.
    cuts: tuple[int, ...] = ()
    surplus: int = 0
    ends_at: int | None = None

    @classmethod
    def plain(cls, role: str, verb: str | None) -> "Scenario":
        """The join and, twice, one kind of call, with nothing unusual about them."""
        steps = (Step(verb, TELLING_LENGTH),) * 2 if verb else ()
        return cls(role, steps, TELLING_SIZE, number=2)

    def control(self) -> "Scenario":
        """The same calls, with peers that behave in the simplest way."""
        return replace(self, order=(), stalls=False, rank_cuts=(), cuts=(), surplus=0, ends_at=None)

    def alone(self, length: int | None = None) -> "Scenario":
        """The last step with no step before it, and with this length if one is given."""
        last = self.steps[-1]
        return replace(self, steps=(last if length is None else replace(last, length=length),))


def play(world: World, scenario: Scenario) -> None:
    world.keep_buffers_small(scenario.stalls)
    for _ in range(scenario.lives):
        scripted = _join(world.again(), scenario)
        if scenario.stalls:
            _call_behind_stalled_readers(scripted, scenario)
            continue
        for step in scenario.steps[:-1]:
            _call(scripted, step, scenario.control())
        for step in scenario.steps[-1:]:
            _call(scripted, step, scenario)


def _join(world: World, scenario: Scenario) -> ScriptedWorld:
    size = scenario.size
    if not scenario.rank_cuts:
        order = [rank for rank in dict.fromkeys([*scenario.order, *range(1, size)]) if rank < size]
        size = max(size, scenario.number + 1) if scenario.role == "worker" else size
        rank = None
        if scenario.deadline:
            rank = world.spawn("the adapter")
            rank.offer_deadline(scenario.deadline)
        return ScriptedWorld.join(world, size, order=order, number=scenario.number, rank=rank)
    return ScriptedWorld.join_in_pieces(world, [scenario.rank_cuts] * (size - 1))


def _call_behind_stalled_readers(scripted: ScriptedWorld, scenario: Scenario) -> None:
    for verb, steps in groupby(scenario.steps, lambda step: step.verb):
        if verb == "send":
            _send_unread(scripted, list(steps))
            continue
        for step in steps:
            if verb == "recv":
                _call(scripted, step, scenario)
            else:
                _reduce_unread(scripted, step)


def _send_unread(scripted: ScriptedWorld, steps: list[Step]) -> None:
    frames = [(step.peer, scripted.fresh(step.length)) for step in steps]
    for index, values in frames:
        with _stalled(scripted):
            sending = scripted.rank.send(index, values)
            scripted.world.loop.await_idle(until=sending.has_replied)
        sending.expect_ok()
    for index, values in frames:
        expect_frame(scripted.peers[index], values)


def _reduce_unread(scripted: ScriptedWorld, step: Step) -> None:
    inputs = scripted.inputs(step.length, exact=True)
    with _stalled(scripted):
        call = scripted.rank.request(step.verb, inputs[0])
        if scripted.is_coordinator:
            scripted.follow(call, inputs).deliver_except()
        scripted.world.loop.await_idle(until=call.has_replied)
    reduction = scripted.follow(call, inputs)
    if not scripted.is_coordinator:
        reduction.deliver_except()
    reduction.expect_sum()


@contextmanager
def _stalled(scripted: ScriptedWorld) -> Iterator[None]:
    """Afterwards the peers read again, but not before the next wait."""
    for peer in scripted.peers:
        peer.stop_reading()
    yield
    for peer in scripted.peers:
        peer.resume_reading()


def _call(scripted: ScriptedWorld, step: Step, scenario: Scenario) -> None:
    peer, reduction = scripted.peers[step.peer] if scripted.peers else None, None
    if step.verb == "send":
        scripted.check_send(scripted.fresh(step.length), step.peer)
        return
    if step.verb == "recv":
        call, due = scripted.rank.recv(step.peer), scripted.fresh(step.length)
    else:
        inputs = scripted.inputs(step.length, exact=scenario.exact_sums)
        reduction = scripted.start_allreduce(inputs, step.verb)
        reduction.deliver_except(step.peer)
        call, due = reduction.call, reduction.due[step.peer] if peer else inputs[0]
    if peer:
        data = frame(scripted.fresh(step.length + scenario.surplus) if scenario.surplus else due)
        cuts = [cut for cut in scenario.cuts if cut < len(data)]
        peer.write_in_pieces(data[: scenario.ends_at], cuts)
        if scenario.ends_at is not None:
            peer.half_close()
    if scenario.surplus or scenario.ends_at is not None:
        call.expect_error()
        if reduction:
            scripted.rank.expect_buffer_unchanged(reduction.inputs[0])
    elif reduction:
        reduction.expect_sum()
    else:
        call.expect_values(due)
