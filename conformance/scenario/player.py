"""The interpreter: it takes the model through a scenario, and does each step for real.

A call that waits for a later step does not hold the script up. Before a scripted peer acts, every
call that is due must end, and every frame that is due must arrive.
"""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import dropwhile

from conformance.harness.expect import expect_announcement
from conformance.harness.world import LOOPBACK, World
from conformance.model.events import Held, Place, Settled, WrongElement
from conformance.model.implementation import Implementation
from conformance.model.violation import Check, Violation, ViolationError
from conformance.network.peer import ScriptedPeer, sip_until
from conformance.network.receiver import Receiver
from conformance.scenario import verdicts
from conformance.scenario.caller import GRACE_SECONDS, Caller, SharedState
from conformance.scenario.history import History
from conformance.scenario.links import Links
from conformance.scenario.model import SHORTEST_DEADLINE, Effect, EndOfTurn, EndOfWorld, Model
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
from conformance.scenario.streams import ModelMessage, PendingCall
from conformance.scenario.wire import Wire
from conformance.spec.decoder import Decoder
from conformance.spec.rules import RULES
from conformance.system.loop import Condition

_QUIET_SECONDS = 0.25
# Most replies come within this, and then the port need not be watched.
_PROMPT_SECONDS = 0.001
# Paces a large join, so that a small backlog does not overflow.
_JOIN_PACE_SECONDS = 0.005
# Watching a port with a thread for each peer is slow, so a range of more peers acts as one.
_FEW_PEERS = 8
# A repeat of more turns is a long life, whose events are not kept.
_MANY_TURNS = 300
# A scripted peer stops reading at twice this.
_FULL_INBOX = 2**25


def play(
    world: World,
    scenario: Scenario,
    *,
    shoulds: Collection[str] = RULES,
    members: Sequence[Implementation] = (),
    tally: Counter[str] | None = None,
    on_turn: Callable[[], None] = lambda: None,
) -> None:
    """Raise the first violation of a `must` rule, or else of one of these `should` rules.

    The real ranks are the `members` in turn, or else the world's implementation. `on_turn` is
    called after each turn of a repeat, and may raise to end the scenario.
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
        # This world cannot go on, but the next may still break a `must` rule.
        warnings.append(violation)
        world.clear()
        later = scenario[player.place + 1 :]
        scenario = tuple(dropwhile(lambda step: not _begins_a_world(step), later))
    for violation in warnings:
        if violation.rule and violation.rule.id in shoulds:
            raise ViolationError(violation)


def _begins_a_world(step: Step) -> bool:
    return isinstance(next(leaves((step,))), NewWorld)


class _Player:
    _stage: SharedState

    def __init__(
        self,
        world: World,
        members: Sequence[Implementation],
        tally: Counter[str] | None,
        warnings: list[Violation],
    ) -> None:
        # Of the last step of the scenario that has had an effect.
        self.place = 0
        # Violations of `should` rules, after which the scenario has gone on.
        self._warnings = warnings
        self._world, self._loop, self._members = world, world.loop, members
        self._tally = Counter[str]() if tally is None else tally
        self._model = Model()
        self._callers: dict[int, Caller] = {}
        self._peers: dict[int, ScriptedPeer] = {}
        self._slow: list[ScriptedPeer] = []
        self._links: Links | None = None
        self._last: Step | None = None
        self._events_of_join = 0
        self._is_giving_up = self._has_new_backlog = False

    def play(self, scenario: Scenario, on_turn: Callable[[], None]) -> None:
        self._loop.alarms.append(self._run_timers)
        try:
            for place, whole in enumerate(scenario):
                # A `world` line first ends the world before it.
                if not _begins_a_world(whole):
                    self.place = place
                for step, rank, peer in self._model.moves_of(whole):
                    if isinstance(step, NewWorld):
                        self.place = place
                    self._move(step, rank, peer)
                    if isinstance(step, EndOfTurn):
                        on_turn()
            for move in self._model.moves(()):
                self._move(*move)
        finally:
            self._loop.alarms.remove(self._run_timers)
            if self._links:
                self._links.lift()

    def with_rule(self, violation: Violation) -> Violation:
        violation = _with_remark_in_place(self._world.violation_of(ViolationError(violation)))
        if violation.rule:
            return violation
        lane = violation.call.lane if violation.call else None
        callers = [it for it in self._callers.values() if lane in (None, it.rank.name)]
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
        """Let the port get as far as it can, before the model changes."""
        is_scripted = self._model.is_scripted
        if isinstance(step, NewWorld) or not (is_scripted or isinstance(step, Wait | Stop)):
            return
        self._await_calls()
        if self._model.is_joined and not self._events_of_join:
            self._events_of_join = len(self._world.recorder.events)
        if isinstance(step, EndOfTurn) and step.repeat.times >= _MANY_TURNS:
            self._forget_calls()
        if isinstance(step, Call) and self._has_new_backlog:
            # Otherwise a port that reads ahead would have the backlog only by chance.
            self._has_new_backlog = False
            self._await_idle()
        if isinstance(step, Call | Sleep | EndOfTurn):
            return
        self._await_frames()
        if isinstance(step, Join) or (step is self._last and len(self._peers) > _FEW_PEERS):
            return
        # A waiting call has its chance to go wrong, and a piece of a frame to be read alone.
        if isinstance(step, Wait | Stop) or any(caller.queue for caller in self._callers.values()):
            self._await_idle()
        elif (
            isinstance(step, Write) and self._model.is_inside_message(rank) and rank in self._peers
        ):
            self._peers[rank].settle(0)

    def _perform(self, step: Step, rank: int, effect: Effect) -> None:
        calls, pieces = effect
        peer = self._peers.get(rank)
        match step:
            case Call() | Sleep():
                self._queue(calls)
            case Write() if peer:
                _write(peer, pieces)
                self._has_new_backlog |= len(pieces[-1][0].stream.unclaimed) > 1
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
                self._set_reading(peer, step)
            case End() if peer:
                self._end_stream(peer, step)
            case Wait() if step.seconds:
                self._pause(step.seconds)
            case Wait() if isinstance(self._last, Write):
                for writer in filter(None, map(self._peers.get, self._last.ranks[-1:])):
                    self._world.recorder.add(Settled(writer.name))
            case Stop() if not self._callers[rank].is_ended:
                self._stage.history.stopped.setdefault(rank, time.monotonic())
                self._callers[rank].rank.stop_and_continue()
            case EndOfWorld():
                self._end_world()

    def _begin(self, step: NewWorld) -> None:
        world, model, members = self._world, self._model, self._members
        world.finish()
        world.keep_buffers_small(step.has_small_buffers)
        is_mixed = len({member.name for member in members}) > 1
        chosen = [members[place % len(members)] for place in range(len(model.real))]
        names = [
            f"rank {number} ({member.name})" if is_mixed else f"rank {number}"
            for number, member in zip(model.real, chosen, strict=True)
        ]
        spawned = world.spawn_all(list(zip(names, chosen, strict=True)))
        ranks, history = dict(zip(model.real, spawned, strict=True)), History()
        self._links = Links(world, ranks, history, self._tally)
        self._stage = SharedState(world, model, self._tally, history, self._links)
        self._callers = {number: Caller(self._stage, number, ranks[number]) for number in ranks}
        self._peers, self._slow, self._events_of_join, self._is_giving_up = {}, [], 0, False
        for rank in spawned if step.deadline else ():
            rank.offer_deadline(1000 * step.deadline)
        self._tally["worlds"] += 1

    def _queue(self, calls: list[PendingCall]) -> None:
        for call in calls:
            caller = self._callers[call.rank]
            for message in call.writes:
                self._stage.links.arm(message)
            self._world.pairs |= verdicts.pairs_of(self._model, call)
            caller.queue.append(call)
            self._go_on()

    def _connect(self, worker: int, pieces: list[tuple[ModelMessage, int, int]]) -> None:
        peer = self._world.try_to_connect(f"scripted {worker}")
        if peer is None:
            # Unless the model allows that end of the join, this fails.
            self._go_on()
            return
        self._add_peer(worker, peer)
        _write(peer, pieces)
        peer.settle(_JOIN_PACE_SECONDS)

    def _accept(self, joining: PendingCall) -> None:
        self._world.listen()
        self._queue([joining])
        self._await_calls()
        if self._callers[joining.rank].has_failed:
            return
        self._add_peer(0, self._world.accepted())
        expect_announcement(self._peers[0], joining.rank)

    def _add_peer(self, number: int, peer: ScriptedPeer) -> None:
        self._peers[number] = peer
        self._stage.wires[self._model.real[0], number] = Wire(peer, self._model)

    def _add_relay(self, joining: PendingCall) -> None:
        """The relay repeats its connect, so the worker need not, and no probe is made."""
        world, worker, links = self._world, joining.rank, self._stage.links
        connection = world.dialler.dial([LOOPBACK], world.port, self._join_is_over)
        if connection is None:
            links.ended.add(worker)
            return
        relay = links.add_relay(worker, connection)
        for route, flow in (((worker, 0), relay.up), ((0, worker), relay.down)):
            name = "the relay from {} to {}".format(*route)
            tap = Receiver(name, Decoder(from_worker=flow is relay.up), self._loop, world.recorder)
            flow.inspect, self._stage.wires[route] = tap.feed, Wire(tap, self._model)
        self._callers[worker].address = f"{LOOPBACK}:{relay.port}"
        self._queue([joining])

    def _set_reading(self, peer: ScriptedPeer, step: Read) -> None:
        self._slow = [other for other in self._slow if other is not peer]
        if step.how == "reads again":
            peer.resume_reading()
            return
        peer.stop_reading()
        if step.how == "reads slowly":
            self._slow.append(peer)

    def _end_stream(self, peer: ScriptedPeer, step: End) -> None:
        """An orderly end comes after the bytes, which the port may not be reading yet."""
        if step.how == "half-closes":
            peer.when_written(peer.half_close)
            return
        self._slow = [other for other in self._slow if other is not peer]
        if step.how == "resets":
            peer.drop_unwritten()
            peer.reset()
            return
        if peer.is_writing:
            peer.resume_reading()
        peer.when_written(peer.close)

    def _pause(self, seconds: float) -> None:
        if self._model.is_scripted and seconds >= SHORTEST_DEADLINE:
            lane = self._callers[self._model.real[0]].rank.name
            self._world.recorder.add(Held(lane, seconds, self._place()))
        end = time.monotonic() + seconds
        # An error must be seen when it comes, since its time decides which rule it breaks.
        while self._loop.pause(end - time.monotonic(), self._can_go_on):
            self._go_on()

    def _place(self) -> Place:
        model = self._model
        if not (queue := model.queues[model.real[0]]):
            has_unread = any(
                stream.unclaimed for stream in model.streams.values() if stream.backlog
            )
            return Place.UNREAD if has_unread else Place.IDLE
        if queue[0].verb in ("coordinator", "close"):
            return Place.CLOSE if queue[0].verb == "close" else Place.NO_WORKER
        written = [message.written for message in queue[0].reads if not message.is_whole]
        if not written:
            return Place.READER
        if not max(written):
            return Place.BEFORE_FRAME
        return Place.IN_COUNT if max(written) < 4 else Place.IN_VALUES

    def _forget_calls(self) -> None:
        """If every frame so far has been taken, keep only the number of the calls."""
        caller = self._callers[self._model.real[0]]
        streams, wires = self._model.streams.values(), self._stage.wires.values()
        is_busy = caller.queue or any(stream.backlog for stream in streams)
        if self._events_of_join and not is_busy and all(wire.is_clear for wire in wires):
            self._world.recorder.elide(caller.rank.name, self._events_of_join)

    def _end_world(self) -> None:
        model, wires = self._model, self._stage.wires.values()
        is_unreported = any(wire.is_awaited for wire in wires)
        # A frame that a failed port has not delivered is excused if its close reports an error.
        if not model.is_scripted or (is_unreported and not model.is_closed):
            closes = [PendingCall(number, "close", 0, is_due=True) for number in self._callers]
            self._queue(closes)
            self._await_calls()
        if model.is_scripted:
            self._await_frames(is_last=True)
            self._loop.await_idle(until=lambda: all(it.ended for it in self._peers.values()))
        for wire in wires:
            wire.check_leftover()
        self._stage.links.lift()
        if (found := self._stage.history.unexplained()) and found.rule:
            if found.rule.level == "must":
                raise ViolationError(found)
            self._warnings.append(found)

    # Waiting

    def _can_go_on(self) -> bool:
        return any(map(Caller.can_go_on, self._callers.values()))

    def _go_on(self) -> None:
        for caller in self._callers.values():
            caller.go_on()
        if not self._model.is_scripted and self._join_is_doomed():
            self._is_giving_up = True
            self._stage.links.timers.after(GRACE_SECONDS, self._give_up_join)

    def _await_idle(self) -> None:
        while self._loop.await_idle(until=self._can_go_on):
            self._go_on()

    def _await_calls(self) -> None:
        while waiting := [caller for caller in self._callers.values() if caller.has_due_call]:
            is_in_time = self._wait(self._has_news_of_calls)
            self._go_on()
            for wire in self._stage.wires.values():
                wire.check()
            if not is_in_time:
                raise ViolationError(_hang(waiting))

    def _has_news_of_calls(self) -> bool:
        callers = self._callers.values()
        if self._can_go_on():
            return True
        if self._model.is_scripted:
            return any(len(peer.inbox) > _FULL_INBOX for peer in self._peers.values())
        return self._join_is_doomed() or not any(caller.has_due_call for caller in callers)

    def _await_frames(self, *, is_last: bool = False) -> None:
        """Those for the scripted peers that are reading."""
        if not self._model.is_scripted:
            return
        caller, wires = self._callers[self._model.real[0]], self._stage.wires
        while True:
            for wire in wires.values():
                wire.check()
            awaited = [
                wire
                for route, wire in wires.items()
                if self._model.streams[route].reading == "reads again" and wire.is_awaited
                if is_last or not (wire.receiver.ended and caller.has_failed)
            ]
            if not awaited:
                return
            if ended := [wire for wire in awaited if wire.receiver.ended]:
                # A call that is out may be about to report why the port has hung up.
                has_news = bool(caller.queue) and self._wait(caller.can_go_on)
            else:
                has_news = self._wait(partial(_has_news, caller, wires.values(), awaited))
            if not has_news:
                (ended or awaited)[0].report_missing()
            self._go_on()

    def _wait(self, has_news: Condition) -> bool:
        """False if nothing came for a whole timeout."""
        stage, loop = self._stage, self._loop
        soonest = stage.links.timers.soonest

        def can_go_on() -> object:
            return has_news() or stage.links.timers.soonest != soonest

        if soonest is not None:
            loop.pause(soonest - time.monotonic(), can_go_on)
            self._run_timers()
            return True
        slow = [peer for peer in self._slow if not peer.ended]
        if slow and not loop.pause(_PROMPT_SECONDS, can_go_on):
            sip_until(slow, can_go_on)
        start, moved = time.monotonic(), loop.moved_bytes
        is_in_time = loop.pause(_QUIET_SECONDS * loop.wait_scale, can_go_on)
        if not is_in_time:
            is_idle = not self._world.pool.is_running()
            is_in_time = loop.wait(can_go_on)
            if is_idle and loop.moved_bytes == moved:
                stage.stuck_seconds += time.monotonic() - start
        for peer in slow:
            peer.stop_reading()
        return is_in_time

    def _run_timers(self) -> None:
        if self._links:
            self._links.timers.run_due()

    def _join_is_over(self) -> bool:
        coordinator = self._callers[0]
        has_replied = coordinator.call is not None and coordinator.call.has_replied()
        is_joining = coordinator.pending is not None and coordinator.pending.verb == "coordinator"
        return has_replied or coordinator.is_ended or not is_joining

    def _join_is_doomed(self) -> bool:
        """A coordinator that loses a worker as it joins may wait for another for ever."""
        if self._is_giving_up or self._join_is_over():
            return False
        return self._stage.links.has_lost_one or bool(self._stage.history.failures)

    def _give_up_join(self) -> None:
        if not self._join_is_over():
            self._callers[0].give_up("lost a worker and waits for another")


def _write(peer: ScriptedPeer, pieces: list[tuple[ModelMessage, int, int]]) -> None:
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


def _has_news(caller: Caller, wires: Iterable[Wire], awaited: list[Wire]) -> bool:
    has_ended = any(wire.receiver.ended for wire in awaited)
    return bool(caller.can_go_on()) or has_ended or any(wire.has_news() for wire in wires)


def _hang(waiting: list[Caller]) -> Violation:
    # A close may wait for a peer to finish, so any other call is the better suspect.
    violation = min(waiting, key=lambda caller: caller.queue[0].verb == "close").hang()
    if len(waiting) == 1:
        return violation
    calls = ", ".join(f"{caller.rank.name} in `{caller.queue[0].verb}`" for caller in waiting)
    return replace(violation, seen=f"{violation.seen}; these still wait: {calls}")


def _with_remark_in_place(violation: Violation) -> Violation:
    """A transcript shows a remark under the line before it, which must be its own rank's."""
    events = list(violation.events)
    if violation.call and any(isinstance(event, WrongElement) for event in events):
        while not isinstance(events[-1], WrongElement):
            del events[-1]
        while events[-2].lane != events[-1].lane:
            del events[-2]
    return replace(violation, events=tuple(events))
