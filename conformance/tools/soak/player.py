"""Playing one episode. No rank waits for the others: each makes its next call when it can."""

import time
from collections import Counter
from collections.abc import Generator, Iterator, Mapping
from functools import partial

from conformance.harness.rank import Call
from conformance.harness.world import LOOPBACK, World
from conformance.model.implementation import Implementation
from conformance.model.violation import Arrays, Check, Violation, ViolationError
from conformance.system.loop import Condition
from conformance.tools.soak.history import Failure, History
from conformance.tools.soak.schedule import Episode, ends
from conformance.tools.soak.trouble import Trouble

# A rank's part. It yields what it is waiting for.
Part = Iterator[Condition]

_QUIET_SECONDS = 0.25
# What a failed rank gets to hang up in, or a doomed join to end in, before it is ended.
_GRACE_SECONDS = 0.1
# The first write to a dead peer draws a reset, the next reports it, and the third raises SIGPIPE.
_WRITES_TO_THE_DEAD = 3


class Player:
    def __init__(
        self,
        world: World,
        episode: Episode,
        implementations: Mapping[str, Implementation],
        tally: Counter[str],
    ) -> None:
        self._world, self._loop, self._episode, self._tally = world, world.loop, episode, tally
        members = enumerate(episode.members)
        self._ranks = world.spawn_all(
            [(f"rank {n} ({it})", implementations[it]) for n, it in members]
        )
        self._trouble = Trouble(world, episode, self._ranks)
        self._traffic, self._history = self._trouble.traffic, self._trouble.history
        self._timers, self._relays = self._trouble.timers, self._trouble.relays
        self._parts: dict[int, tuple[Part, Condition]] = {}
        self._is_giving_up = False
        # In all, how long nothing has moved although nothing was held up and nobody computed.
        self._stuck_seconds = 0.0

    def play(self) -> History:
        """Raises at a wrong result, a crash or a hang. Errors are for the history to judge."""
        self._loop.alarms.append(self._timers.run_due)
        try:
            self._start()
            while self._advance():
                self._wait()
        finally:
            self._loop.alarms.remove(self._timers.run_due)
            self._trouble.lift()
            self._tally.update(self._trouble.struck)
        return self._history

    def _start(self) -> None:
        size = len(self._ranks)
        self._joining = self._world.start_coordinator(size, self._ranks[0])
        self._parts[0] = self._part(0, self._joining), self._joining.has_replied
        for worker in self._episode.join_order:
            # The relay repeats its connect, so the worker need not, and no probe is made.
            connection = self._world.dialler.dial([LOOPBACK], self._world.port, self._join_is_over)
            if connection is None:
                return
            self._trouble.add_relay(worker, connection)
            address = f"{LOOPBACK}:{self._relays[worker].port}"
            call = self._ranks[worker].request("worker", address, worker, size)
            self._parts[worker] = self._part(worker, call), call.has_replied

    def _advance(self) -> bool:
        """Let every rank go as far as it can, and say whether any has more to do."""
        for number, (part, is_ready) in list(self._parts.items()):
            waiting_for: Condition | None = None if number in self._trouble.killed else is_ready
            while waiting_for and waiting_for():
                waiting_for = next(part, None)
            if waiting_for:
                self._parts[number] = part, waiting_for
            else:
                del self._parts[number]
        if self._join_is_doomed():
            self._is_giving_up = True
            self._timers.after(_GRACE_SECONDS, self._give_up_join)
        return bool(self._parts)

    def _wait(self) -> None:
        soonest, killed = self._timers.soonest, self._trouble.killed

        def has_news() -> bool:
            can_go_on = any(n in killed or is_ready() for n, (_, is_ready) in self._parts.items())
            return can_go_on or self._timers.soonest != soonest or self._join_is_doomed()

        start, moved = time.monotonic(), self._trouble.moved_bytes
        if soonest is not None:
            self._loop.pause(soonest - start, has_news)
        elif not self._loop.pause(_QUIET_SECONDS, has_news):
            is_idle = not self._world.pool.is_busy()
            if not self._loop.wait(has_news):
                raise ViolationError(self._hang())
            if is_idle and moved == self._trouble.moved_bytes:
                self._stuck_seconds += time.monotonic() - start

    def _hang(self) -> Violation:
        calls = [call for number in self._parts if (call := self._ranks[number].pending)]
        # A close may wait for a peer to finish, so any other call is the better suspect.
        call = min(calls, key=lambda it: it.verb == "close")
        waiting = ", ".join(f"{it.rank.name} in `{it.verb}`" for it in calls)
        seen = f"after {self._loop.last_wait} these still wait: {waiting}"
        expected = "every call to end once the faults are lifted"
        return Violation(Check.REPLY, "hang", expected, seen, call.request)

    def _part(self, number: int, joining: Call) -> Part:
        rank = self._ranks[number]
        has_succeeded = self._judge(number, 0, joining, stuck_before=0)
        for index, step in list(enumerate(self._episode.steps))[1:]:
            if has_succeeded and (step.verb != "send" or number in ends(step.route)):
                has_succeeded = yield from self._take_step(number, index)
        # Whether it reports an error is its choice.
        yield rank.close().has_replied
        if not has_succeeded:
            # Its peers need not learn of the failure before it is gone.
            self._timers.after(_GRACE_SECONDS, partial(self._trouble.dismiss, number))

    def _take_step(self, number: int, index: int) -> Generator[Condition, None, bool]:
        rank, step = self._ranks[number], self._episode.steps[index]
        for fault in step.faults:
            if fault.kind == "late" and fault.rank == number:
                self._trouble.note(fault)
                yield self._timers.expiry(fault.seconds)
        own, stuck_before = self._traffic.inputs[index].get(number), self._stuck_seconds
        peer = 0 if number else step.route[0] - 1
        if own is None:
            call = rank.recv(peer)
        else:
            call = rank.send(peer, own) if step.verb == "send" else rank.allreduce(own)
        yield call.has_replied
        if self._judge(number, index, call, stuck_before):
            return True
        if own is not None and call.verb == "allreduce":
            asking = rank.request("buffer")
            yield asking.has_replied
            asking.compare(
                Arrays(own, asking.values()), any_nan=False, check=Check.UNCHANGED_BUFFER
            )
            self._tally["buffers"] += 1
        yield from self._write_to_the_dead(number)
        return False

    def _write_to_the_dead(self, number: int) -> Part:
        for worker, relay in self._relays.items():
            if number in (0, worker) and not relay.is_open:
                for _ in range(_WRITES_TO_THE_DEAD):
                    peer = 0 if number else worker - 1
                    yield self._ranks[number].send(peer, self._world.fresh(1)).has_replied

    def _judge(self, number: int, index: int, call: Call, stuck_before: float) -> bool:
        """Check a call that has ended, and say whether it succeeded."""
        step = self._episode.steps[index]
        self._tally["calls"] += 1
        if not call.succeeds():
            self._tally["errors"] += 1
            assert call.reply is not None
            seen = f"replied {call.reply.as_event(call.rank.name, call.verb)}"
            self._note_failure(number, index, call, seen, stuck_before)
            return False
        if step.verb == "mismatch":
            call.fail(Check.ERROR, "wrong", "a round of unequal lengths to fail")
        for route in step.routes(len(self._ranks)):
            sender, receiver = ends(route)
            if receiver == number and not (
                route[0] in self._relays
                and self._trouble.flow(route).delivered >= self._traffic.end_of(route, index)
            ):
                expected = f"no success of `{call.verb}` without all the bytes of rank {sender}"
                call.fail(Check.WAITING, "wrong", expected)
        if call.verb in ("recv", "allreduce"):
            call.expect_values(self._traffic.results[index])
        if call.verb == "allreduce" and self._relays:
            self._tally.update(["sums", f"sums of {self._episode.members[number]}"])
        return True

    def _note_failure(
        self, number: int, index: int, call: Call, seen: str, stuck_before: float
    ) -> None:
        start, end = call.request.time, time.monotonic()
        waited = end - start - (self._stuck_seconds - stuck_before)
        expected = f"`{call.verb}` to succeed in step {index}, as no fault prevents it"
        seen = f"{call.rank.name} {seen}"
        violation = Violation(Check.SUCCESS, "error", expected, seen, call.request)
        is_mismatch = self._episode.steps[index].verb == "mismatch"
        self._history.failures.append(Failure(number, start, end, waited, is_mismatch, violation))

    def _join_is_over(self) -> bool:
        return self._joining.has_replied() or 0 in self._trouble.killed

    def _join_is_doomed(self) -> bool:
        """A coordinator that loses a worker as it joins may wait for another for ever."""
        if self._is_giving_up or self._join_is_over():
            return False
        is_link_lost = any(it.was_broken or it.down.has_ended for it in self._relays.values())
        return bool(is_link_lost or self._trouble.killed or self._history.failures)

    def _give_up_join(self) -> None:
        if not self._join_is_over():
            self._note_failure(0, 0, self._joining, "lost a worker and waits for another", 0)
            self._trouble.kill(0)
