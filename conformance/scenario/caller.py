"""One real rank: it makes its calls as soon as it can, and each reply is held against the model."""

import time
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from conformance.harness.rank import AdapterCall, Rank
from conformance.harness.world import World
from conformance.model.violation import Arrays, Check, Violation, ViolationError
from conformance.scenario import verdicts
from conformance.scenario.history import Failure, History
from conformance.scenario.links import Links
from conformance.scenario.model import Model
from conformance.scenario.streams import ModelStream, PendingCall
from conformance.scenario.wire import Wire
from conformance.spec.arrays import same
from conformance.spec.rules import RULES
from conformance.system.loop import Condition

# What a failed rank gets to hang up in, or a doomed join to end in, before it is ended.
GRACE_SECONDS = 0.1


@dataclass
class SharedState:
    """What the ranks of one world share."""

    world: World
    model: Model
    tally: Counter[str]
    history: History
    links: Links
    # By sender and receiver, for each real sender.
    wires: dict[tuple[int, int], Wire] = field(default_factory=dict)
    # In all, how long nothing has moved although a call was due and nobody computed.
    stuck_seconds: float = 0.0
    # The real ranks that have been asked to close.
    closing: set[int] = field(default_factory=set)


class Caller:
    def __init__(self, stage: SharedState, number: int, rank: Rank) -> None:
        self.rank = rank
        self.queue: deque[PendingCall] = deque()
        # The request that is out or was last, and what the model knows of it.
        self.call: AdapterCall | None = None
        self.pending: PendingCall | None = None
        self.has_failed = self._is_done = False
        self.address = stage.world.address
        self._stage, self._model, self._number = stage, stage.model, number
        # The streams on which a call failed that need not have. It may have taken a frame or not.
        self._out_of_step: set[ModelStream] = set()
        self._is_ready: Condition = self.queue.__len__
        self._work = self._make_calls()

    @property
    def is_ended(self) -> bool:
        return self._number in self._stage.links.ended

    @property
    def has_due_call(self) -> bool:
        return bool(self.queue) and self.queue[0].is_due and not (self._is_done or self.is_ended)

    def can_go_on(self) -> object:
        return self._is_ready() and not self.is_ended

    def go_on(self) -> None:
        while self.can_go_on():
            self._is_ready = next(self._work)

    def hang(self) -> Violation:
        assert self.call is not None
        self.rank.check_for_hidden_exit()
        pending = self.queue[0]
        if self.has_failed or verdicts.may_fail(self._model, pending):
            return self.call.hang(Check.ERROR if pending.must_fail else Check.REPLY)
        return self.call.hang(Check.SUCCESS)

    def give_up(self, seen: str) -> None:
        """Count the call that is out as failed, and end the rank."""
        assert self.call is not None
        self._note_failure(self.queue[0], self.call, seen, 0)
        self._stage.links.kill(self._number)

    def _make_calls(self) -> Iterator[Condition]:
        stage = self._stage
        while True:
            pending = self.queue[0]
            if pending.verb == "sleep":
                stage.tally["late"] += 1
                yield stage.links.timers.expiry(pending.seconds)
            elif any(message.stream in self._out_of_step for message in pending.reads):
                # Nobody knows its right result, so it is left out, and its frames stay unread.
                self._out_of_step.update(message.stream for message in pending.reads)
            else:
                yield from self._make(pending)
            if self.has_failed and (pending.is_join or not self._model.is_scripted):
                break
            self.queue.popleft()
            if not self.queue:
                yield self.queue.__len__
        if not self._model.is_scripted:
            # Its peers need not learn of the failure before it is gone.
            yield self._request(PendingCall(self._number, "close", 0)).has_replied
            stage.links.timers.after(GRACE_SECONDS, partial(stage.links.dismiss, self._number))
        self._is_done = True
        yield lambda: False

    def _make(self, pending: PendingCall) -> Iterator[Condition]:
        stage, stuck_before = self._stage, self._stage.stuck_seconds
        call = self._request(pending)
        yield call.has_replied
        stage.tally["calls"] += 1
        # Wrong bytes from one real rank would otherwise be blamed on the rank that read them.
        for wire in () if self._model.is_scripted else stage.wires.values():
            wire.check()
        if call.succeeds():
            self._judge_success(pending, call)
            return
        self._judge_error(pending, call, stuck_before)
        if pending.own and pending.is_round:
            self.call = asking = self.rank.request("buffer")
            yield asking.has_replied
            unchanged = Arrays(pending.own.bits, asking.values())
            asking.compare(unchanged, any_nan=False, check=Check.UNCHANGED_BUFFER)
            stage.tally["buffers"] += 1

    def _request(self, pending: PendingCall) -> AdapterCall:
        world, size = self._stage.world, self._model.world.size
        own = [pending.own.bits] if pending.own else []
        match pending.verb:
            case "send" | "recv":
                call = self.rank.request(pending.verb, pending.index, *own)
            case "coordinator":
                call = world.start_coordinator(size, self.rank)
            case "worker":
                call = self.rank.request("worker", self.address, self._number, size)
            case "close":
                self._stage.closing.add(self._number)
                # A close over unread frames may destroy those that are on their way.
                if self._out_of_step:
                    self._release_frames()
                call = self.rank.close()
            case _:
                call = self.rank.request(pending.verb, *own)
        for message in pending.writes:
            if wire := self._stage.wires.get((self._number, message.stream.receiver)):
                wire.owe(message, pending, call)
        self.call, self.pending = call, pending
        return call

    def _judge_success(self, pending: PendingCall, call: AdapterCall) -> None:
        stage, is_scripted = self._stage, self._model.is_scripted
        if pending.must_fail:
            call.fail(Check.ERROR, "wrong", f"`{call.verb}` to fail")
        for message in pending.reads:
            if not (message.is_whole and (is_scripted or stage.links.has_delivered(message))):
                sender = message.stream.sender
                expected = f"`{call.verb}` to wait for all the bytes of rank {sender}"
                call.fail(Check.WAITING, "wrong", expected)
        if pending.verb == "recv":
            [message] = pending.reads
            call.compare(Arrays(message.bits, call.values()), any_nan=message.is_of_round)
        elif pending.own and pending.is_round:
            self._judge_sum(pending, call)
            if pending.reads and not is_scripted:
                stage.tally["sums"] += 1
                stage.tally[f"sums of {self.rank.process.implementation.name}"] += 1

    def _judge_sum(self, pending: PendingCall, call: AdapterCall) -> None:
        assert pending.own is not None
        expected, seen = (pending.total or pending.reads[0]).bits, call.values()
        if same(expected, seen):
            return
        # Whether the sum that went out is wrong too tells two kinds of mistake apart.
        wires = [self._stage.wires.get((0, it.stream.receiver)) for it in pending.writes]
        if pending.total and self._model.is_scripted:
            self._stage.world.loop.await_idle()
            for wire in filter(None, wires):
                wire.check()
        if pending.total and not any(wire and wire.is_clear for wire in wires):
            arrays = Arrays(expected, seen, tuple(pending.total.addends))
        else:
            arrays = Arrays(expected, seen, own=pending.own.bits)
        call.compare(arrays, any_nan=True)

    def _judge_error(self, pending: PendingCall, call: AdapterCall, stuck_before: float) -> None:
        stage = self._stage
        stage.tally["errors"] += 1
        if pending.has_bad_index:
            return
        if not pending.must_fail:
            self._out_of_step.update(message.stream for message in pending.reads)
        self._release_frames()
        if not self.has_failed:
            assert call.reply is not None
            seen = f"replied {call.reply.as_event(self.rank.name, call.verb)}"
            self._note_failure(pending, call, seen, stuck_before)
        # With no other real rank, nothing can turn up later that explains the error.
        found = stage.history.unexplained() if self._model.is_scripted else None
        if found and found.rule and found.rule.level == "must":
            raise ViolationError(found)

    def _release_frames(self) -> None:
        for (sender, _), wire in self._stage.wires.items():
            if sender == self._number:
                wire.release()

    def _note_failure(
        self, pending: PendingCall, call: AdapterCall, seen: str, stuck_before: float
    ) -> None:
        stage, model, violation = self._stage, self._model, None
        start, end = call.request.time, time.monotonic()
        if not verdicts.may_fail(model, pending):
            check = Check.SUCCESS if pending.is_due else Check.WAITING
            expected = f"`{call.verb}` to {'succeed' if pending.is_due else 'wait'}"
            seen = f"{self.rank.name} {seen}"
            violation = Violation(check, "error", expected, seen, call.request)
            violation = replace(
                stage.world.violation_of(ViolationError(violation)),
                rule=RULES[verdicts.rule_of(model, pending)],
                line=pending.line,
            )
        waited = end - start - (stage.stuck_seconds - stuck_before)
        excuse = verdicts.excuse_for_error(model, pending, stage.closing)
        stage.history.failures.append(Failure(self._number, start, end, waited, violation, excuse))
        self.has_failed = True
