"""Plays a scenario against a port: applies each move to the model, and then does it for real.

Each move has three parts. `_prepare` lets the port get as far as it can. The model applies the
move, and returns the calls to make and the bytes to write. `_perform` then queues the calls, or
lets a scripted peer act.

A call that waits for a later step does not hold the scenario up. But before a scripted peer acts,
every due call must end and every owed frame must arrive. Where every rank is real, the player only
queues the calls, and waits at a `wait`, at a stop and at the world's end.

caller.py makes a rank's calls and judges the replies, wire.py checks the bytes that a rank writes,
links.py injects the faults, and waiting.py does the waiting.
"""

import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import cycle, dropwhile

from conformance.harness.expect import expect_announcement
from conformance.harness.rank import Rank
from conformance.harness.world import LOOPBACK, World
from conformance.model.events import Held, Place, Settled, WrongElement
from conformance.model.implementation import Implementation
from conformance.model.violation import Check, Violation, ViolationError
from conformance.network.peer import ScriptedPeer
from conformance.network.receiver import Receiver
from conformance.scenario import verdicts
from conformance.scenario.caller import Caller, SharedState
from conformance.scenario.history import History
from conformance.scenario.links import Links
from conformance.scenario.model import (
    SHORTEST_DEADLINE,
    Effect,
    EndOfTurn,
    EndOfWorld,
    Model,
    Piece,
)
from conformance.scenario.steps import (
    Call,
    End,
    Join,
    NewWorld,
    Read,
    Scenario,
    Sleep,
    Step,
    Stop,
    Wait,
    Write,
    leaves,
)
from conformance.scenario.streams import PendingCall
from conformance.scenario.waiting import Waiter
from conformance.scenario.wire import Wire
from conformance.spec.decoder import Decoder
from conformance.spec.rules import RULES

# A worker waits up to this long for its rank to be read, so that a large join does not overflow a
# small listen backlog.
_JOIN_PACE_SECONDS = 0.005
# Watching a port with a thread for each peer is slow. So in a world of more peers than this, the
# player does not wait for the port to be idle between the peers of one step.
_FEW_PEERS = 8
# The events of a repeat with this many turns could fill the memory, so a summary replaces them.
_MANY_TURNS = 300


def play(
    world: World,
    scenario: Scenario,
    *,
    shoulds: Collection[str] = RULES,
    members: Sequence[Implementation] = (),
    tally: Counter[str] | None = None,
    on_turn: Callable[[], None] = lambda: None,
    then_finish: bool = False,
) -> None:
    """Play a scenario. Raise the first violation of a `must` rule, or else of one of `shoulds`.

    The real ranks take their implementations from `members` in turn, or else from the world.
    `tally` counts the worlds, calls, errors and faults. `on_turn` is called after each turn of a
    repeat, and may raise to end the scenario. With `then_finish`, a pass ends in `world.finish`.
    """
    warnings: list[Violation] = []
    while scenario:
        player = _Player(world, members or [world.implementation], tally, warnings)
        try:
            player.play(scenario, on_turn)
            break
        except ViolationError as error:
            violation = player.with_rule(error.violation)
        if violation.rule and violation.rule.level == "must":
            raise ViolationError(violation)
        # This world cannot go on, but a later world may still break a `must` rule.
        warnings.append(violation)
        world.clear()
        later = scenario[player.position + 1 :]
        scenario = tuple(dropwhile(lambda step: not _begins_a_world(step), later))
    for violation in warnings:
        if violation.rule and violation.rule.id in shoulds:
            raise ViolationError(violation)
    if then_finish:
        world.finish()


def _begins_a_world(step: Step) -> bool:
    return isinstance(next(leaves((step,))), NewWorld)


class _Player:
    """Plays a scenario up to its end or to the first violation that is raised."""

    def __init__(
        self,
        world: World,
        members: Sequence[Implementation],
        tally: Counter[str] | None,
        warnings: list[Violation],
    ) -> None:
        # This is the index in the scenario of the last step that has been begun.
        self.position = 0
        # These violations of `should` rules did not stop the scenario.
        self._warnings = warnings
        self._world, self._loop, self._members = world, world.loop, members
        self._tally = Counter[str]() if tally is None else tally
        self._model = Model()
        self._last: Step | None = None
        self._has_new_backlog = False
        self._set_up({})

    def _set_up(self, ranks: dict[int, Rank]) -> None:
        """Create the state of a world with these real ranks."""
        history = History()
        links = Links(self._world, ranks, history, self._tally)
        self._shared = SharedState(self._world, self._model, self._tally, history, links)
        self._callers = {number: Caller(self._shared, number, ranks[number]) for number in ranks}
        self._waiter = Waiter(self._shared, self._callers)
        # The first events are those of the join, and a summary never replaces them.
        self._events_of_join = 0

    def play(self, scenario: Scenario, on_turn: Callable[[], None]) -> None:
        self._loop.alarms.append(self._run_timers)
        try:
            for position, outer in enumerate(scenario):
                # The first moves of a `world` step still belong to the world before it.
                if not _begins_a_world(outer):
                    self.position = position
                for step, rank, peer in self._model.moves_of(outer):
                    if isinstance(step, NewWorld):
                        self.position = position
                    self._move(step, rank, peer)
                    if isinstance(step, EndOfTurn):
                        on_turn()
            for move in self._model.ending_moves():
                self._move(*move)
        finally:
            self._loop.alarms.remove(self._run_timers)
            self._shared.links.shut_down()

    def _run_timers(self) -> None:
        self._shared.links.timers.run_due()

    def with_rule(self, violation: Violation) -> Violation:
        """Return the violation with its events. Add a rule and a line if it has no rule."""
        violation = _ending_at_wrong_element(self._world.violation_of(ViolationError(violation)))
        if violation.rule:
            return violation
        lane = violation.call.lane if violation.call else None
        callers = [caller for caller in self._callers.values() if lane in (None, caller.rank.name)]
        pending = next((caller.pending for caller in callers if caller.pending), None)
        rule = verdicts.rule_of(self._model, pending) if pending else "join.waits-for-all"
        if violation.check is Check.UNCHANGED_BUFFER:
            rule = "failure.buffer-unchanged"
        elif violation.kind == "crash" and "failure.end-of-stream" in self._model.circumstances:
            rule = "failure.dead-peer"
        elif violation.check is Check.ANNOUNCEMENT:
            rule = "join.rank-little-endian"
        return replace(violation, rule=RULES[rule], line=pending.line if pending else 0)

    # Steps

    def _move(self, step: Step, rank: int, peer: int) -> None:
        self._prepare(step, rank)
        self._perform(step, rank, self._model.apply(step, rank, peer))
        self._last = step

    def _prepare(self, step: Step, rank: int) -> None:
        """Let the port get as far as it can before the move changes the model."""
        is_scripted = self._model.is_scripted
        if isinstance(step, NewWorld) or not (is_scripted or isinstance(step, Wait | Stop)):
            return
        self._waiter.await_calls()
        if self._model.is_joined and not self._events_of_join:
            self._events_of_join = len(self._world.recorder.events)
        if isinstance(step, EndOfTurn) and step.repeat.times >= _MANY_TURNS:
            self._summarise_events()
        if isinstance(step, Call) and self._has_new_backlog:
            # A port that reads ahead gets the time to take in the backlog before its next call.
            self._has_new_backlog = False
            self._waiter.await_idle()
        if isinstance(step, Call | Sleep | EndOfTurn):
            return
        self._waiter.await_frames()
        peers = self._shared.peers
        if isinstance(step, Join) or (step is self._last and len(peers) > _FEW_PEERS):
            return
        # A waiting call gets time to go wrong, and a piece of a frame gets time to be read alone.
        if isinstance(step, Wait | Stop) or any(caller.queue for caller in self._callers.values()):
            self._waiter.await_idle()
        elif isinstance(step, Write) and self._model.is_inside_message(rank) and rank in peers:
            peers[rank].settle(0)

    def _perform(self, step: Step, rank: int, effect: Effect) -> None:
        calls, pieces = effect
        peer = self._shared.peers.get(rank)
        match step:
            case Call() | Sleep():
                self._queue(calls)
            case Write() if peer:
                _write(peer, pieces)
                stream = self._model.streams[rank, self._model.port_rank]
                self._has_new_backlog |= len(stream.unclaimed) > 1
            case NewWorld():
                self._begin(step)
                self._queue(calls)
            case Join() if not calls:
                self._connect(rank, pieces)
            case Join() if self._model.is_scripted:
                self._accept(calls[0])
            case Join():
                self._add_relay(calls[0])
            case Read() if peer:
                self._set_reading(rank, peer, step)
            case End() if peer:
                self._end_stream(rank, peer, step)
            case Wait() if step.seconds:
                self._pause(step.seconds)
            case Wait() if isinstance(self._last, Write):
                if writer := self._shared.peers.get(self._last.ranks[-1]):
                    self._world.recorder.add(Settled(writer.name))
            case Stop() if not self._callers[rank].is_ended:
                self._shared.history.stopped.setdefault(rank, time.monotonic())
                self._callers[rank].rank.stop_and_continue()
            case EndOfWorld():
                self._end_world()

    def _begin(self, step: NewWorld) -> None:
        world, model, members = self._world, self._model, self._members
        world.finish()
        world.keep_buffers_small(step.has_small_buffers)
        is_mixed = len({member.name for member in members}) > 1
        wanted = [
            (f"rank {number} ({member.name})" if is_mixed else f"rank {number}", member)
            for number, member in zip(model.real, cycle(members))
        ]
        spawned = world.spawn_all(wanted)
        self._set_up(dict(zip(model.real, spawned, strict=True)))
        if step.deadline:
            for rank in spawned:
                rank.offer_deadline(1000 * step.deadline)
        self._tally["worlds"] += 1

    def _queue(self, calls: list[PendingCall]) -> None:
        for call in calls:
            caller = self._callers[call.rank]
            for message in call.writes:
                self._shared.links.arm(message)
            self._world.pairs |= verdicts.pairs_of(self._model, call)
            caller.queue.append(call)
            self._waiter.go_on()

    def _connect(self, worker: int, pieces: list[Piece]) -> None:
        """Connect a scripted worker to the real coordinator."""
        peer = self._world.try_to_connect(f"scripted {worker}")
        if peer is None:
            # The join has ended early. Judging its reply raises, unless the model allows that end.
            self._waiter.go_on()
            return
        self._add_peer(worker, peer)
        _write(peer, pieces)
        peer.settle(_JOIN_PACE_SECONDS)

    def _accept(self, joining: PendingCall) -> None:
        """Let the real worker join a scripted coordinator."""
        self._world.listen()
        self._queue([joining])
        self._waiter.await_calls()
        if self._callers[joining.rank].has_failed:
            return
        self._add_peer(0, self._world.accepted())
        expect_announcement(self._shared.peers[0], joining.rank)

    def _add_peer(self, number: int, peer: ScriptedPeer) -> None:
        self._shared.peers[number] = peer
        self._shared.wires[self._model.port_rank, number] = Wire(peer, self._model)

    def _add_relay(self, joining: PendingCall) -> None:
        """Let a real worker join the real coordinator through a relay.

        The relay connects first, and retries until the coordinator listens. So the worker needs no
        retry, and the coordinator meets no probing connection.
        """
        world, worker, links = self._world, joining.rank, self._shared.links
        connection = world.dialler.dial([LOOPBACK], world.port, self._waiter.join_is_over)
        if connection is None:
            links.ended.add(worker)
            return
        relay = links.add_relay(worker, connection)
        for route, flow in (((worker, 0), relay.up), ((0, worker), relay.down)):
            name = f"the relay from {route[0]} to {route[1]}"
            tap = Receiver(name, Decoder(from_worker=flow is relay.up), self._loop, world.recorder)
            flow.inspect = tap.feed
            self._shared.wires[route] = Wire(tap, self._model)
        self._callers[worker].address = f"{LOOPBACK}:{relay.port}"
        self._queue([joining])

    def _set_reading(self, rank: int, peer: ScriptedPeer, step: Read) -> None:
        self._shared.slow_readers.pop(rank, None)
        if step.how == "reads again":
            peer.resume_reading()
            return
        peer.stop_reading()
        if step.how == "reads slowly":
            self._shared.slow_readers[rank] = peer

    def _end_stream(self, rank: int, peer: ScriptedPeer, step: End) -> None:
        """End a peer's stream. A close or half-close waits until the peer's bytes have gone out."""
        if step.how == "half-closes":
            peer.when_written(peer.half_close)
            return
        self._shared.slow_readers.pop(rank, None)
        if step.how == "resets":
            peer.drop_unwritten()
            peer.reset()
            return
        if peer.is_writing:
            peer.resume_reading()
        peer.when_written(peer.close)

    def _pause(self, seconds: float) -> None:
        if self._model.is_scripted and seconds >= SHORTEST_DEADLINE:
            lane = self._callers[self._model.port_rank].rank.name
            self._world.recorder.add(Held(lane, seconds, _where_the_port_waits(self._model)))
        self._waiter.pause(seconds)

    def _summarise_events(self) -> None:
        """Replace the events since the join by a summary, if no call or frame is outstanding."""
        caller = self._callers[self._model.port_rank]
        streams, wires = self._model.streams.values(), self._shared.wires.values()
        is_busy = caller.queue or any(stream.backlog for stream in streams)
        if self._events_of_join and not is_busy and all(wire.is_clear for wire in wires):
            self._world.recorder.elide(caller.rank.name, self._events_of_join)

    def _end_world(self) -> None:
        model, wires = self._model, self._shared.wires.values()
        is_undelivered = any(wire.is_awaited for wire in wires)
        # A port may lose a frame if its `close` reports an error, so it is asked to close first.
        if not model.is_scripted or (is_undelivered and not model.is_closed):
            closes = [PendingCall(number, "close", 0, is_due=True) for number in self._callers]
            self._queue(closes)
            self._waiter.await_calls()
        if model.is_scripted:
            self._waiter.await_frames(is_last=True)
            peers = self._shared.peers.values()
            self._loop.await_idle(until=lambda: all(peer.ended for peer in peers))
        for wire in wires:
            wire.check_leftover()
        self._shared.links.shut_down()
        if (found := self._shared.history.unexplained()) and found.rule:
            if found.rule.level == "must":
                raise ViolationError(found)
            self._warnings.append(found)


def _write(peer: ScriptedPeer, pieces: list[Piece]) -> None:
    data = b"".join(message.data[start:end] for message, start, end in pieces)
    message, start, end = pieces[-1]
    is_rank = isinstance(message.content, int)
    meaning = f"rank {message.content}" if is_rank else None
    if (start, end) != (0, message.size):
        meaning = f"bytes {start} to {end - 1} of {message.size}"
    if len(pieces) > 1:
        last = f", the last up to byte {end}" if end < message.size else ""
        meaning = f"{len(pieces)} messages{last}"
    peer.write(data, meaning)


def _where_the_port_waits(model: Model) -> Place:
    queue = model.queues[model.port_rank]
    if not queue:
        has_unread = any(stream.unclaimed and stream.backlog for stream in model.streams.values())
        return Place.UNREAD if has_unread else Place.IDLE
    if queue[0].verb == "coordinator":
        return Place.NO_WORKER
    if queue[0].verb == "close":
        return Place.CLOSE
    written = [message.written for message in queue[0].reads if not message.is_whole]
    if not written:
        return Place.READER
    if not max(written):
        return Place.BEFORE_FRAME
    return Place.IN_COUNT if max(written) < 4 else Place.IN_VALUES


def _ending_at_wrong_element(violation: Violation) -> Violation:
    """Cut the events so that they end in a rank's reply and the remark on its wrong element.

    A transcript shows a remark under the line before it, so that line must be the same rank's.
    """
    events = list(violation.events)
    if violation.call and any(isinstance(event, WrongElement) for event in events):
        while not isinstance(events[-1], WrongElement):
            del events[-1]
        while events[-2].lane != events[-1].lane:
            del events[-2]
    return replace(violation, events=tuple(events))
