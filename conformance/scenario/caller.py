"""Makes one real rank's calls, each as soon as it can, and checks each reply against the model."""

import time
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from conformance.harness.rank import AdapterCall, Rank
from conformance.harness.world import World
from conformance.model.violation import Arrays, Check, Violation, ViolationError
from conformance.network.peer import ScriptedPeer
from conformance.scenario import verdicts
from conformance.scenario.history import Failure, History
from conformance.scenario.links import Links
from conformance.scenario.model import Model
from conformance.scenario.streams import ModelStream, PendingCall
from conformance.scenario.wire import Wire
from conformance.spec.arrays import same
from conformance.spec.rules import RULES
from conformance.system.loop import Condition

# A failed rank gets this long to end its connections, and a join that has lost a worker gets this
# long to fail. Then the process is ended.
GRACE_SECONDS = 0.1


@dataclass
class SharedState:
    """The state of one world, which the player and every `Caller` share."""

    world: World
    model: Model
    tally: Counter[str]
    history: History
    links: Links
    # The key is a real sender and its receiver.
    wires: dict[tuple[int, int], Wire] = field(default_factory=dict)
    # The key of these two is the scripted peer's rank.
    peers: dict[int, ScriptedPeer] = field(default_factory=dict)
    slow_readers: dict[int, ScriptedPeer] = field(default_factory=dict)
    # This adds up the time in which a call was due, no byte moved and no rank computed.
    stuck_seconds: float = 0.0
    # These real ranks have been asked to close.
    closing: set[int] = field(default_factory=set)

    def check_wires(self) -> None:
        for wire in self.wires.values():
            wire.check()


class Caller:
    """Works through one real rank's queue of calls.

    `_make_calls` is a generator that yields a condition whenever it must wait. `go_on` resumes it
    once the condition holds. So one thread can drive all the ranks.
    """

    def __init__(self, shared: SharedState, number: int, rank: Rank) -> None:
        self.rank = rank
        self.queue: deque[PendingCall] = deque()
        # These are the adapter's current or last request, and the model's record of the call.
        self.call: AdapterCall | None = None
        self.pending: PendingCall | None = None
        self.has_failed = self._is_done = False
        self.address = shared.world.address
        self._shared, self._model, self._number = shared, shared.model, number
        # A call on these streams failed unexpectedly, and may or may not have taken a frame.
        self._out_of_step: set[ModelStream] = set()
        self._is_ready: Condition = lambda: self.queue
        self._work = self._make_calls()

    @property
    def is_ended(self) -> bool:
        return self._number in self._shared.links.ended

    @property
    def has_due_call(self) -> bool:
        return bool(self.queue) and self.queue[0].is_due and not (self._is_done or self.is_ended)

    def can_go_on(self) -> object:
        return self._is_ready() and not self.is_ended

    def go_on(self) -> None:
        while self.can_go_on():
            self._is_ready = next(self._work)

    def hang(self) -> Violation:
        """Return the violation for a current call that has not ended in time."""
        assert self.call is not None
        self.rank.check_for_hidden_exit()
        pending = self.queue[0]
        if self.has_failed or verdicts.may_fail(self._model, pending):
            return self.call.hang(Check.ERROR if pending.must_fail else Check.REPLY)
        return self.call.hang(Check.SUCCESS)

    def give_up(self, seen: str) -> None:
        """Count the current call as failed, and kill the rank."""
        assert self.call is not None
        self._note_failure(self.queue[0], self.call, seen, 0)
        self._shared.links.kill(self._number)

    def _make_calls(self) -> Iterator[Condition]:
        shared = self._shared
        while True:
            pending = self.queue[0]
            if pending.verb == "sleep":
                shared.tally["sleep"] += 1
                yield shared.links.timers.expiry(pending.seconds)
            elif any(message.stream in self._out_of_step for message in pending.reads):
                # The call's right result is unknown, so it is skipped and its frames stay unread.
                self._out_of_step.update(message.stream for message in pending.reads)
            else:
                yield from self._make(pending)
            if self.has_failed and (pending.is_join or not self._model.is_scripted):
                break
            self.queue.popleft()
            if not self.queue:
                yield lambda: self.queue
        if not self._model.is_scripted:
            # A port need not tell its peers of a failure, so the rank is closed and ended.
            yield self._request(PendingCall(self._number, "close", 0)).has_replied
            shared.links.timers.after(GRACE_SECONDS, partial(shared.links.dismiss, self._number))
        self._is_done = True
        yield lambda: False

    def _make(self, pending: PendingCall) -> Iterator[Condition]:
        shared, stuck_before = self._shared, self._shared.stuck_seconds
        call = self._request(pending)
        yield call.has_replied
        shared.tally["calls"] += 1
        if not self._model.is_scripted:
            # Wrong bytes from one real rank would otherwise be blamed on the rank that read them.
            shared.check_wires()
        if call.succeeds():
            self._judge_success(pending, call)
            return
        self._judge_error(pending, call, stuck_before)
        if pending.own and pending.is_round:
            self.call = asking = self.rank.request("buffer")
            yield asking.has_replied
            unchanged = Arrays(pending.own.bits, asking.values())
            asking.compare(unchanged, any_nan=False, check=Check.UNCHANGED_BUFFER)
            shared.tally["buffers"] += 1

    def _request(self, pending: PendingCall) -> AdapterCall:
        world, size = self._shared.world, self._model.world.size
        own = [pending.own.bits] if pending.own else []
        match pending.verb:
            case "send" | "recv":
                call = self.rank.request(pending.verb, pending.index, *own)
            case "coordinator":
                call = world.start_coordinator(size, self.rank)
            case "worker":
                call = self.rank.request("worker", self.address, self._number, size)
            case "close":
                self._shared.closing.add(self._number)
                # A close over unread frames may destroy the frames that the rank has sent.
                if self._out_of_step:
                    self._release_frames()
                call = self.rank.close()
            case _:
                call = self.rank.request(pending.verb, *own)
        for message in pending.writes:
            if wire := self._shared.wires.get((self._number, message.stream.receiver)):
                wire.owe(message, pending, call)
        self.call, self.pending = call, pending
        return call

    def _judge_success(self, pending: PendingCall, call: AdapterCall) -> None:
        shared, is_scripted = self._shared, self._model.is_scripted
        if pending.must_fail:
            call.fail(Check.ERROR, "wrong", f"`{call.verb}` to fail")
        for message in pending.reads:
            if not (message.is_whole and (is_scripted or shared.links.has_delivered(message))):
                sender = message.stream.sender
                expected = f"`{call.verb}` to wait for all the bytes of rank {sender}"
                call.fail(Check.WAITING, "wrong", expected)
        if pending.verb == "recv":
            [message] = pending.reads
            call.compare(Arrays(message.bits, call.values()), any_nan=message.is_of_round)
        elif pending.own and pending.is_round:
            self._judge_sum(pending, call)
            if pending.reads and not is_scripted:
                shared.tally["sums"] += 1
                shared.tally[f"sums of {self.rank.process.implementation.name}"] += 1

    def _judge_sum(self, pending: PendingCall, call: AdapterCall) -> None:
        assert pending.own is not None
        expected, seen = (pending.total or pending.reads[0]).bits, call.values()
        if same(expected, seen):
            return
        # The diagnosis needs to know whether the sum that was sent to the workers is wrong too.
        wires = [self._shared.wires.get((0, message.stream.receiver)) for message in pending.writes]
        if pending.total and self._model.is_scripted:
            self._shared.world.loop.await_idle()
            for wire in filter(None, wires):
                wire.check()
        if pending.total and not any(wire and wire.is_clear for wire in wires):
            arrays = Arrays(expected, seen, tuple(pending.total.addends))
        else:
            arrays = Arrays(expected, seen, own=pending.own.bits)
        call.compare(arrays, any_nan=True)

    def _judge_error(self, pending: PendingCall, call: AdapterCall, stuck_before: float) -> None:
        shared = self._shared
        shared.tally["errors"] += 1
        if pending.has_bad_index:
            return
        if not pending.must_fail:
            self._out_of_step.update(message.stream for message in pending.reads)
        self._release_frames()
        if not self.has_failed:
            assert call.reply is not None
            seen = f"replied {call.reply.as_event(self.rank.name, call.verb)}"
            self._note_failure(pending, call, seen, stuck_before)
        # With no other real rank, no later event can explain the error.
        found = shared.history.unexplained() if self._model.is_scripted else None
        if found and found.rule and found.rule.level == "must":
            raise ViolationError(found)

    def _release_frames(self) -> None:
        for (sender, _), wire in self._shared.wires.items():
            if sender == self._number:
                wire.release()

    def _note_failure(
        self, pending: PendingCall, call: AdapterCall, seen: str, stuck_before: float
    ) -> None:
        shared, model, violation = self._shared, self._model, None
        start, end = call.request.time, time.monotonic()
        if not verdicts.may_fail(model, pending):
            check = Check.SUCCESS if pending.is_due else Check.WAITING
            expected = f"`{call.verb}` to {'succeed' if pending.is_due else 'wait'}"
            seen = f"{self.rank.name} {seen}"
            violation = Violation(check, "error", expected, seen, call.request)
            violation = replace(
                shared.world.violation_of(ViolationError(violation)),
                rule=RULES[verdicts.rule_of(model, pending)],
                line=pending.line,
            )
        waited = end - start - (shared.stuck_seconds - stuck_before)
        excuse = verdicts.excuse_for_error(model, pending, shared.closing)
        shared.history.failures.append(Failure(self._number, start, end, waited, violation, excuse))
        self.has_failed = True
