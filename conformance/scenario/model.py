"""The protocol as a state machine, with no I/O. All of its transitions are in this file.

Each connection is two streams of messages. As soon as the script lists a call, the call claims the
messages that it will read, and appends those that it will write. So its right result is known
however early or late a port makes it.

Each real rank has a queue of calls. After every step, the model ends each call at the head of a
queue that any correct port could end: its messages are whole or never will be, and what it writes
is being read or fits in any buffer. Such a call is *due*, and only a due call can hang. A scenario
in which a call never becomes due could deadlock a correct port, and is refused.

verdicts.py says which outcomes of a call are legal, and under which rule.
"""

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from conformance.scenario.parsing import ScenarioError
from conformance.scenario.steps import (
    FATAL_FAULTS,
    Call,
    End,
    Fault,
    Join,
    NewWorld,
    RankStep,
    Read,
    Repeat,
    Scenario,
    Sleep,
    Step,
    Stop,
    Values,
    Wait,
    Write,
    frame_bytes,
    only,
    writes,
)
from conformance.scenario.streams import Array, ModelMessage, ModelStream, PendingCall, Sum

# A port may give up after the first, and should not before the second.
SHORTEST_DEADLINE, PROPER_DEADLINE = 1.2, 10
MOST_BYTES_WAITING = 2**28
MOST_REAL_RANKS = 32
MOST_SECONDS = 600
# Any connection's buffers hold this much for a peer that is not reading.
_FITTING_BYTES = 2**13
# While a coordinator waits inside one rank, only this many more connections may fit in its backlog.
_SMALLEST_BACKLOG = 3
# From this many calls or unread frames on, their number is the likely trouble.
_MANY = 130
_TURNOVERS = 8


class IllegalStepError(ScenarioError):
    def __init__(self, step: Step, cause: str, hint: str = "") -> None:
        super().__init__(cause, hint, step.line)
        self.step = step


class DeadlockError(ScenarioError):
    """The script has come to a point that a call must end before."""

    def __init__(self, call: PendingCall, cause: str, debts: list[Step]) -> None:
        super().__init__(f"a correct port could wait for ever in this `{call.verb}`: {cause}")
        self.line = call.line
        # The writes that would let the call end.
        self.debts = debts


@dataclass(frozen=True)
class EndOfWorld(Step):
    pass


@dataclass(frozen=True)
class EndOfTurn(Step):
    repeat: Repeat


# A step, for one of its ranks and one of its peers.
Move = tuple[Step, int, int]
# The new calls, and the bytes from and to which each message has now been written.
Effect = tuple[list[PendingCall], list[tuple[ModelMessage, int, int]]]


def check(scenario: Scenario) -> None:
    """Raise ScenarioError unless every correct port can get through it."""
    model = Model()
    for move in model.moves(scenario):
        model.apply(*move)


class Model:
    def __init__(self) -> None:
        self.worlds = 0
        self._serials = itertools.count(1)
        self._is_open, self._seconds = False, 0.0
        self._start(NewWorld(1, 0))

    def _start(self, world: NewWorld) -> None:
        self.world = world
        self.is_scripted = world.port is not None
        self.real = range(world.size) if world.port is None else only(world.port)
        self.workers = only(world.port) if world.port else range(1, world.size)
        routes = [route for worker in self.workers for route in ((worker, 0), (0, worker))]
        self.streams = {route: ModelStream(*route) for route in routes}
        self.queues: dict[int, deque[PendingCall]] = {rank: deque() for rank in self.real}
        self.unconnected = list(self.workers)
        self.is_joined = self.is_closed = self.has_failed_round = self.has_bad_rank = False
        # The rules that cover what has been unusual in this world.
        self.circumstances = {"join.starts-afresh"} if self.worlds > 1 else set()
        self.calls = self._behind_unfinished_rank = 0
        self._waited_in_join = 0.0
        self._aggregating: set[int] = set()
        self._unsettled_rounds: deque[PendingCall] = deque()

    def peers_of(self, rank: int) -> range:
        return only(0) if rank else self.workers

    def is_gone(self, peer: int, rank: int) -> bool:
        """True if the peer no longer reads from this rank, and answers a write with a reset."""
        return self.streams[peer, rank].ending in ("closes", "resets")

    def is_inside_message(self, peer: int) -> bool:
        return self.streams[peer, self.real[0]].unfinished is not None

    # From steps to moves

    def moves(self, scenario: Scenario) -> Iterator[Move]:
        """With all that goes without saying. Apply each move before you take the next."""
        for step in scenario:
            yield from self.moves_of(step)
        yield from self._ending_moves()

    def moves_of(self, step: Step) -> Iterator[Move]:
        if isinstance(step, Repeat):
            end_of_turn = EndOfTurn(step), 0, 0
            for _ in range(step.times):
                for inner in step.steps:
                    yield from self.moves_of(inner)
                yield end_of_turn
            return
        if isinstance(step, NewWorld):
            yield from self._ending_moves()
        elif not self._is_open:
            raise IllegalStepError(
                step, "no world has begun", "start with `world 3, port is rank 0`"
            )
        elif not (self.is_joined or self._belongs_to_join(step)):
            if isinstance(step, End) and set(step.ranks) & set(self._inside_their_ranks()):
                cause = "a coordinator that loses a worker inside its rank may wait for ever"
                raise IllegalStepError(step, cause)
            yield from self._joining_moves()
        if not isinstance(step, RankStep):
            yield step, 0, 0
            return
        for rank in step.ranks:
            for peer in step.peers or only(0) if isinstance(step, Call) else only(0):
                yield step, rank, peer

    def _belongs_to_join(self, step: Step) -> bool:
        if isinstance(step, Write) and self.world.port == 0:
            return not any(rank in self.unconnected for rank in step.ranks)
        is_pause = isinstance(step, Wait | Stop) and self.world.port == 0
        return is_pause or isinstance(step, Join | Fault)

    def _joining_moves(self) -> Iterator[Move]:
        for worker in self._inside_their_ranks():
            yield writes(worker), worker, 0
        for worker in self.unconnected.copy():
            yield Join(only(worker)), worker, 0
        self.is_joined = True

    def _ending_moves(self) -> Iterator[Move]:
        if not self._is_open:
            return
        yield from self._joining_moves()
        for stream in self.streams.values():
            if stream.reading != "reads again" and not self.is_gone(stream.receiver, stream.sender):
                yield Read(only(stream.receiver), "reads again"), stream.receiver, 0
        yield EndOfWorld(), 0, 0

    def _inside_their_ranks(self) -> list[int]:
        messages = (self.streams[worker, 0].unfinished for worker in self.workers)
        return [rank.stream.sender for rank in messages if rank and isinstance(rank.content, int)]

    # Transitions. Each refuses its step before it changes anything.

    def apply(self, step: Step, rank: int, peer: int) -> Effect:
        effect: Effect = [], []
        if isinstance(step, RankStep):
            self._require_place(step, rank)
        match step:
            case Call():
                effect[0].append(self._call(step, rank, peer))
            case Write():
                effect[1].extend(self._write(step, rank))
            case EndOfTurn() | Stop():
                return effect
            case NewWorld():
                effect[0].extend(self._begin(step))
            case Join():
                effect = self._join(step, rank)
            case Sleep():
                self._count_time(step, step.seconds)
                sleep = PendingCall(rank, "sleep", step.line, seconds=step.seconds)
                effect[0].append(self._queue(sleep))
            case Read():
                self._set_reading(step, rank)
            case End():
                self._end_stream(step, rank)
            case Wait():
                self._wait(step)
            case Fault():
                self._plan_fault(step)
            case EndOfWorld():
                self._end_world()
        self._progress()
        return effect

    def _require_place(self, step: RankStep, rank: int) -> None:
        if rank >= self.world.size:
            raise IllegalStepError(step, f"a world of {self.world.size} has no rank {rank}")
        if self.has_bad_rank and self.is_joined:
            raise IllegalStepError(step, "the join has failed", "begin a new `world`")
        if isinstance(step, Join):
            return
        is_for_port = isinstance(step, Call | Sleep | Stop)
        if is_for_port and rank not in self.real:
            hint = "a scripted peer `writes`, `closes` or `stops reading`"
            raise IllegalStepError(step, f"rank {rank} is scripted, and makes no calls", hint)
        if not is_for_port and rank in self.real:
            hint = "the port's steps are `send`, `recv`, `allreduce` and `close`"
            raise IllegalStepError(step, f"rank {rank} is the port, and no scripted peer", hint)
        if not is_for_port and (rank, self.world.port) not in self.streams:
            raise IllegalStepError(step, f"the port is a worker, and never meets rank {rank}")
        if self.is_closed and isinstance(step, Call | Sleep | Write):
            raise IllegalStepError(step, "the port has closed", "begin a new `world`")

    def _begin(self, world: NewWorld) -> list[PendingCall]:
        if (world.port or 0) >= world.size:
            raise IllegalStepError(world, f"a world of {world.size} has no rank {world.port}")
        if world.port is None and world.size > MOST_REAL_RANKS:
            raise IllegalStepError(world, f"the port plays at most {MOST_REAL_RANKS} ranks at once")
        if world.port is None and world.has_small_buffers:
            raise IllegalStepError(world, "only scripted peers have small buffers")
        self.worlds += 1
        self._is_open = True
        self._start(world)
        if world.port:
            return []
        joining = PendingCall(0, "coordinator", world.line)
        joining.reads = [self.streams[worker, 0].claim(joining) for worker in self.workers]
        return [self._queue(joining)]

    def _join(self, step: Join, worker: int) -> Effect:
        if worker not in self.unconnected:
            hint = "the first call, or a peer's end or change of reading, joins all workers"
            raise IllegalStepError(step, f"rank {worker} is no worker that has yet to join", hint)
        is_real, size = worker in self.real, self.world.size
        if is_real and (step.announces, step.up_to) != (None, None):
            raise IllegalStepError(step, "only a scripted worker can join in another way")
        if step.announces not in (None, 0, size, size + 1):
            cause = f"only the ranks 0, {size} and {size + 1} make this join fail for certain"
            raise IllegalStepError(step, cause)
        if (step.up_to or 0) > 3:
            raise IllegalStepError(step, "a rank has 4 bytes, so it can stop at byte 0 to 3")
        behind = self._behind_unfinished_rank + 1 if self._inside_their_ranks() else 0
        if behind > _SMALLEST_BACKLOG:
            cause = "too many workers connect behind an unfinished rank for a small backlog"
            raise IllegalStepError(step, cause)
        self._behind_unfinished_rank = behind
        if worker != self.unconnected[0]:
            self.circumstances.add("peer.index-follows-rank")
        self.unconnected.remove(worker)
        self.has_bad_rank |= step.announces is not None
        stream = self.streams[worker, 0]
        message = stream.append(worker if step.announces is None else step.announces)
        if is_real:
            return [self._queue(PendingCall(worker, "worker", step.line, writes=[message]))], []
        return [], [self._release(message, step.up_to)]

    def _write(self, step: Write, peer: int) -> list[tuple[ModelMessage, int, int]]:
        stream = self.streams[peer, self.real[0]]
        unfinished, sizes = stream.unfinished, [frame_bytes(it.length) for it in step.frames]
        if stream.ending:
            raise IllegalStepError(step, f"rank {peer} has ended its stream")
        if sizes:
            least, size = 1, sizes[-1]
        elif unfinished:
            least, size = unfinished.written + 1, unfinished.size
        else:
            raise IllegalStepError(step, f"rank {peer} has begun no frame", "write `frame 67`")
        if step.up_to is not None and not least <= step.up_to < size:
            cause = f"bytes {least - 1} to {size - 1} are left, so no write ends at {step.up_to}"
            raise IllegalStepError(step, cause, "leave out `up to byte` to write them all")
        self._require_room(step, sum(sizes))
        messages = [unfinished] if unfinished else []
        messages += [stream.append(self._array(values)) for values in step.frames]
        if len(messages) > 1 or len(stream.unclaimed) > 1:
            self.circumstances.add("stream.coalesced")
        if len(stream.unclaimed) > _MANY:
            self.circumstances.add("history.backlog")
            # A backlog that the port has long borne is not what makes it fail.
            if self.calls > _TURNOVERS * len(stream.unclaimed):
                self.circumstances.discard("history.backlog")
        whole = [self._release(message, None) for message in messages[:-1]]
        return [*whole, self._release(messages[-1], step.up_to)]

    def _release(self, message: ModelMessage, up_to: int | None) -> tuple[ModelMessage, int, int]:
        start, stream = message.written, message.stream
        stream.write(message, message.size if up_to is None else up_to)
        stream.unfinished = None if up_to is None else message
        if up_to is not None:
            self.circumstances.add("stream.split")
        return message, start, message.written

    def _call(self, step: Call, rank: int, peer: int) -> PendingCall:
        peers = self.peers_of(rank)
        self._require_possible(step, rank, peer)
        own = self._array(step.values) if step.values else None
        call = PendingCall(rank, step.verb, step.line, own=own)
        call.follows_failed_round = self.has_failed_round
        self.calls += 1
        if step.verb == "aggregate":
            self._aggregating.add(rank)
        if self.calls > _MANY:
            self.circumstances.add("history.long-life")
        if step.bad_index is not None:
            call.index, call.has_bad_index = step.bad_index, True
            self.circumstances.add("peer.index-in-range")
            return self._queue(call)
        if step.verb == "close":
            self.is_closed = True
            self.circumstances.add("stream.queued-before-close")
            return self._queue(call)
        if step.peers:
            call.index, peers = peers.index(peer), only(peer)
        if step.verb != "send":
            call.reads = [self.streams[other, rank].claim(call) for other in peers]
        if call.own:
            call.total = Sum(call.own, call.reads) if call.is_round and not rank else None
            call.writes = [self.streams[rank, to].append(call.total or call.own) for to in peers]
        for message in call.writes:
            message.is_of_round = call.is_round
            if self.is_gone(receiver := message.stream.receiver, rank):
                self.streams[receiver, rank].is_lossy = True
        if call.is_round and self.is_scripted:
            self._unsettled_rounds.append(call)
        return self._queue(call)

    def _require_possible(self, step: Call, rank: int, peer: int) -> None:
        peers = self.peers_of(rank)
        if step.peers and peer not in peers:
            hint = f"for a call with a bad peer index, write `index {len(peers)}`"
            raise IllegalStepError(step, f"rank {peer} is no peer of rank {rank}", hint)
        if step.bad_index is not None and step.bad_index < len(peers):
            cause = f"index {step.bad_index} is in range"
            raise IllegalStepError(step, cause, f"write its rank, {peers[step.bad_index]}")
        if rank in self._aggregating and step.verb not in ("aggregate", "close"):
            raise IllegalStepError(step, "the aggregator may have taken the transport for itself")
        if step.verb == "close" and not self.is_scripted:
            raise IllegalStepError(
                step, "where every rank is real, each closes after its last call"
            )
        if step.verb == "close" and self.debts():
            raise self._deadlock(self.queues[rank][0])
        if step.verb == "recv" and step.peers and self._may_have_failed_a_round():
            cause = "an earlier round has failed or still may, so the next frame is not known"
            raise IllegalStepError(step, cause, "let the peers write that round's frames first")
        if step.values and not self.is_scripted:
            self._require_room(step, frame_bytes(step.values.length))

    def _require_room(self, step: Step, more: int) -> None:
        if more + sum(stream.backlog for stream in self.streams.values()) > MOST_BYTES_WAITING:
            cause = f"more than {MOST_BYTES_WAITING // 2**20} MiB would be waiting to be read"
            raise IllegalStepError(step, cause)

    def _set_reading(self, step: Read, peer: int) -> None:
        stream = self.streams[self.real[0], peer]
        if self.is_gone(peer, self.real[0]):
            raise IllegalStepError(step, f"rank {peer} has left")
        if (stream.reading, step.how) == ("reads slowly", "stops reading"):
            hint = f"put `{peer} reads again` in between"
            raise IllegalStepError(step, f"rank {peer} may still have frames to read", hint)
        stream.reading = step.how
        if step.how == "reads again":
            stream.drain()
        else:
            self.circumstances.add("stream.slow-reader")

    def _end_stream(self, step: End, peer: int) -> None:
        port = self.real[0]
        inward, outward = self.streams[peer, port], self.streams[port, peer]
        if self.is_gone(peer, port) or inward.ending == step.how:
            raise IllegalStepError(step, f"rank {peer} has done that already, or has left")
        inward.ending = step.how
        is_written_to = outward.backlog or any(
            message.stream is outward and not message.is_taken
            for call in self.queues[port]
            for message in call.writes
        )
        # A close over unread bytes is a reset too.
        inward.is_lossy = step.how == "resets" or (step.how == "closes" and bool(is_written_to))
        self.circumstances.add("stream.queued-before-close")

    def _wait(self, step: Wait) -> None:
        if not self.is_joined and self._inside_their_ranks():
            if self._waited_in_join + step.seconds > SHORTEST_DEADLINE:
                cause = f"a coordinator may drop a rank that takes over {SHORTEST_DEADLINE} s"
                raise IllegalStepError(step, cause)
            self._waited_in_join += step.seconds
        self._count_time(step, step.seconds)
        if step.seconds:
            is_waiting = any(self.queues.values())
            rule = "time.long-wait" if step.seconds > SHORTEST_DEADLINE else "stream.split"
            self.circumstances.add(rule if is_waiting else "time.idle")

    def _count_time(self, step: Step, seconds: float) -> None:
        self._seconds += seconds
        if self._seconds > MOST_SECONDS:
            raise IllegalStepError(step, f"the pauses add up to more than {MOST_SECONDS} s")

    def _plan_fault(self, fault: Fault) -> None:
        route = fault.sender, fault.receiver
        if self.is_scripted:
            raise IllegalStepError(fault, "such a fault needs `port is every rank`")
        if route not in self.streams:
            raise IllegalStepError(fault, "no bytes go from rank {} to rank {}".format(*route))
        if fault.is_in_rank and fault.sender not in self.unconnected:
            raise IllegalStepError(fault, f"rank {fault.sender} has no rank left to announce")
        if fault.kind in ("stop", "kill") and fault.number not in route:
            raise IllegalStepError(fault, f"rank {fault.number} is at neither end")
        if fault.kind in ("chop", "throttle") and not fault.number:
            raise IllegalStepError(fault, "a piece has at least one byte")
        self._count_time(fault, fault.seconds)
        self.streams[route].faults.append(fault)
        if fault.kind in FATAL_FAULTS:
            self.circumstances.add("failure.end-of-stream")
        else:
            self.circumstances.add("stream.split" if fault.kind == "chop" else "stream.combined")

    def _end_world(self) -> None:
        if waiting := [queue[0] for queue in self.queues.values() if queue]:
            raise self._deadlock(waiting[0])
        for stream in self.streams.values():
            if stream.faults:
                raise IllegalStepError(
                    stream.faults[0], "no frame follows for this fault to strike"
                )
            # Its receiver would close over unread bytes, and could lose what it has sent.
            if stream.unclaimed and not self.is_scripted:
                cause = f"rank {stream.receiver} never reads a frame of rank {stream.sender}"
                raise ScenarioError(f"in this world, {cause}", line=self.world.line)
        self._is_open = False

    def _array(self, values: Values) -> Array:
        return Array(values, next(self._serials))

    def _queue(self, call: PendingCall) -> PendingCall:
        self.queues[call.rank].append(call)
        return call

    # Which calls are due

    def _progress(self) -> None:
        """Go on until nothing changes. Only between real ranks can one call unblock another."""
        before = None
        while True:
            for queue in self.queues.values():
                while queue and self._advance(queue[0]):
                    self._finish(queue.popleft())
            if self.is_scripted:
                return
            state = [*map(len, self.queues.values()), *(s.backlog for s in self.streams.values())]
            if state == before:
                return
            before = state

    def _advance(self, call: PendingCall) -> bool:
        """Take the call as far as any correct port would get, and say whether it ends."""
        if call.verb == "close":
            # A graceful close waits until its peers have seen the end.
            return not any(self._is_deaf(self.streams[call.rank, peer]) for peer in self._peers)
        if not call.total and not all(map(self._offer, call.writes)):
            return False
        if not all(message.is_whole or message.stream.ending for message in call.reads):
            return False
        for message in call.reads:
            message.stream.take(message)
        if not call.total or call.must_fail:
            return True
        # A coordinator writes in any order, so one worker that does not read may hold up all.
        return all(map(self._can_pass, call.writes)) and all(map(self._offer, call.writes))

    @property
    def _peers(self) -> range:
        return self.peers_of(self.real[0])

    def _offer(self, message: ModelMessage) -> bool:
        """Write a real rank's message, and say whether that write can end."""
        stream = message.stream
        if not message.written:
            stream.write(message, message.size)
        if self.is_scripted and stream.reading == "reads again":
            stream.drain()
        return self._can_pass(message)

    def _can_pass(self, message: ModelMessage) -> bool:
        stream, reader = message.stream, message.reader
        if message.is_taken or stream.backlog + message.size - message.written <= _FITTING_BYTES:
            return True
        if self.is_scripted:
            return not self._is_deaf(stream)
        if self.is_gone(stream.receiver, stream.sender):
            return True
        # A coordinator reads in any order, so its rounds count only once they have taken all.
        if reader is None or reader.total or self.queues[reader.rank][0] is not reader:
            return False
        return all(own.is_taken or own.stream.backlog <= _FITTING_BYTES for own in reader.writes)

    def _is_deaf(self, stream: ModelStream) -> bool:
        is_gone = self.is_gone(stream.receiver, stream.sender)
        return stream.reading == "stops reading" and not is_gone

    def _may_have_failed_a_round(self) -> bool:
        rounds = self._unsettled_rounds
        while rounds and all(it.is_whole for it in rounds[0].reads) and not rounds[0].must_fail:
            rounds.popleft()
        return bool(rounds)

    def _finish(self, call: PendingCall) -> None:
        call.is_due = True
        for message in call.reads:
            # Without this cycle, the arrays are freed as soon as the call has been judged.
            message.reader = None
        if not call.must_fail:
            self._may_have_failed_a_round()
            return
        if call.has_bad_index:
            return
        if call.is_round and not self.has_failed_round:
            self.has_failed_round = True
            for later in self.queues[call.rank]:
                later.follows_failed_round = True
        for message in call.reads:
            if not message.is_whole or (call.own and message.length != call.own.length):
                message.stream.failed_call = message.stream.failed_call or call
        # Among real ranks, one that has failed is closed.
        for peer in () if self.is_scripted else self.peers_of(call.rank):
            self.streams[call.rank, peer].ending = "closes"

    # Calls that are not due

    def debts(self) -> list[Step]:
        """The writes that the scripted peers owe to the calls so far."""
        steps: list[Step] = []
        for peer in self._peers if self.is_scripted else ():
            stream = self.streams[peer, self.real[0]]
            if stream.ending:
                continue
            if stream.unfinished and stream.unfinished.reader:
                steps.append(writes(peer))
            for message in stream.awaited:
                own = message.reader and message.reader.own
                steps.append(writes(peer, Values(own.length if own else 3)))
        return steps

    def _deadlock(self, call: PendingCall) -> DeadlockError:
        blocked = [it for it in call.writes if it.written and not self._can_pass(it)]
        missing = [it for it in call.reads if not (it.is_whole or it.stream.ending)]
        if missing and not blocked:
            does = "never finishes its frame" if missing[0].written else "writes it no frame"
            cause = f"rank {missing[0].stream.sender} {does}"
        else:
            stuck = next((it for it in call.writes if not self._can_pass(it)), None)
            cause = f"rank {stuck.stream.receiver} does not read" if stuck else "no peer reads"
        return DeadlockError(call, cause, self.debts())
