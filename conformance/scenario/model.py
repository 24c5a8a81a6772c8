"""The protocol as a state machine, with no I/O. It refuses what a correct port could fail.

The model takes a scenario one *move* at a time. `moves` writes out the repeats and ranges, and adds
what a scenario may leave unsaid: the remaining workers join before the first step that needs the
world, and at the world's end every peer reads again. `apply` then makes one move, or raises
ScenarioError.

As soon as a call is applied, it claims the messages that it will read and appends those that it
will write. So its right result is known however early or late a port makes the call. It then waits
in its rank's queue until it is *due*, which state.py defines. A scenario in which a call never
becomes due could deadlock a correct port, and is refused.

verdicts.py says which outcomes of a call are legal, and under which rule.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from conformance.scenario.parsing import ScenarioError
from conformance.scenario.state import WorldState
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
from conformance.scenario.streams import Array, ModelMessage, PendingCall, Sum

# A call that gives up within 1.2 s breaks a `must` rule, and within 10 s a `should` rule.
SHORTEST_DEADLINE, PROPER_DEADLINE = 1.2, 10
MOST_BYTES_WAITING = 2**28
MOST_REAL_RANKS = 32
MOST_SECONDS = 600
# With more calls or unread frames than this, their number is the likely cause of a failure.
_MANY = 130
# A coordinator may accept nobody while it waits for the rest of a rank. Only this many further
# connections are sure to fit in its listen backlog.
_SMALLEST_BACKLOG = 3


class IllegalStepError(ScenarioError):
    def __init__(self, step: Step, cause: str, hint: str = "") -> None:
        super().__init__(cause, hint, step.line)
        self.step = step


@dataclass(frozen=True)
class EndOfWorld(Step):
    pass


@dataclass(frozen=True)
class EndOfTurn(Step):
    repeat: Repeat


# A move is a step, one of its ranks and one of its peers. A missing rank or peer is 0.
Move = tuple[Step, int, int]
# A piece is a message, and the start and end of its bytes that a scripted peer writes in one move.
Piece = tuple[ModelMessage, int, int]
# The effect of a move is the calls to make and the pieces to write.
Effect = tuple[list[PendingCall], list[Piece]]


def check(scenario: Scenario) -> None:
    """Raise ScenarioError unless every correct port can get through the scenario."""
    model = Model()
    model.apply_all(model.moves(scenario))


class Model(WorldState):
    def __init__(self) -> None:
        self._worlds = 0
        self._serials = itertools.count(1)
        self._is_open, self._seconds = False, 0.0
        # A placeholder stands in until the first `world` step.
        self._start(NewWorld(1, 0))

    def _start(self, world: NewWorld) -> None:
        super()._start(world)
        self._unconnected = list(self.workers)
        self.is_joined = self.is_closed = self._has_bad_rank = False
        # This set holds the rule that covers each unusual thing that has happened in this world.
        self.circumstances = {"join.starts-afresh"} if self._worlds > 1 else set()
        self.calls = self._behind_unfinished_rank = 0
        # The last write that left over _MANY frames unread sets these two counts.
        self.backlog_frames = self.calls_before_backlog = 0
        self._waited_in_join = 0.0
        self._aggregating: set[int] = set()

    # From steps to moves

    def moves(self, scenario: Scenario) -> Iterator[Move]:
        """Yield the scenario's moves. They depend on the state, so apply each before the next."""
        for step in scenario:
            yield from self.moves_of(step)
        yield from self.ending_moves()

    def moves_of(self, step: Step) -> Iterator[Move]:
        if isinstance(step, Repeat):
            end_of_turn = EndOfTurn(step), 0, 0
            for _ in range(step.times):
                for inner in step.steps:
                    yield from self.moves_of(inner)
                yield end_of_turn
            return
        if isinstance(step, NewWorld):
            yield from self.ending_moves()
        elif not self._is_open:
            raise IllegalStepError(
                step, "no world has begun", "start with `world 3, port is rank 0`"
            )
        elif not (self.is_joined or self._belongs_to_join(step)):
            if isinstance(step, End) and set(step.ranks) & set(self._workers_inside_rank()):
                cause = "a coordinator that loses a worker inside its rank may wait for ever"
                raise IllegalStepError(step, cause)
            yield from self._joining_moves()
        if not isinstance(step, RankStep):
            yield step, 0, 0
            return
        peers = step.peers if isinstance(step, Call) and step.peers else only(0)
        for rank in step.ranks:
            for peer in peers:
                yield step, rank, peer

    def _belongs_to_join(self, step: Step) -> bool:
        """True if the step can happen before the remaining workers have joined."""
        if isinstance(step, Write) and self.world.port == 0:
            return not any(rank in self._unconnected for rank in step.ranks)
        is_pause = isinstance(step, Wait | Stop) and self.world.port == 0
        return is_pause or isinstance(step, Join | Fault)

    def _joining_moves(self) -> Iterator[Move]:
        for worker in self._workers_inside_rank():
            yield writes(worker), worker, 0
        for worker in self._unconnected.copy():
            yield Join(only(worker)), worker, 0
        self.is_joined = True

    def ending_moves(self) -> Iterator[Move]:
        """Yield the moves that end the open world, if there is one."""
        if not self._is_open:
            return
        yield from self._joining_moves()
        for stream in self.streams.values():
            if stream.reading != "reads again" and not self.is_gone(stream.receiver, stream.sender):
                yield Read(only(stream.receiver), "reads again"), stream.receiver, 0
        yield EndOfWorld(), 0, 0

    def _workers_inside_rank(self) -> list[int]:
        """Return the workers that have connected and not yet announced their whole rank."""
        messages = (self.streams[worker, 0].unfinished for worker in self.workers)
        return [rank.stream.sender for rank in messages if rank and isinstance(rank.content, int)]

    # Transitions. The generators go on after a refused step, so each transition checks its step
    # before it changes a stream or a queue.

    def apply_all(self, moves: Iterable[Move]) -> None:
        for move in moves:
            self.apply(*move)

    def apply(self, step: Step, rank: int, peer: int) -> Effect:
        calls: list[PendingCall] = []
        pieces: list[Piece] = []
        if isinstance(step, RankStep):
            self._require_rank_can_act(step, rank)
        match step:
            case Call():
                calls = [self._call(step, rank, peer)]
            case Write():
                pieces = self._write(step, rank)
            case EndOfTurn() | Stop():
                return calls, pieces
            case NewWorld():
                calls = self._begin(step)
            case Join():
                calls, pieces = self._join(step, rank)
            case Sleep():
                self._count_time(step, step.seconds)
                calls = [self._queue(PendingCall(rank, "sleep", step.line, seconds=step.seconds))]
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
        return calls, pieces

    def _require_rank_can_act(self, step: RankStep, rank: int) -> None:
        if rank >= self.world.size:
            raise IllegalStepError(step, f"a world of {self.world.size} has no rank {rank}")
        if self._has_bad_rank and self.is_joined:
            raise IllegalStepError(step, "the join has failed", "begin a new `world`")
        if isinstance(step, Join):
            return
        is_for_port = isinstance(step, Call | Sleep | Stop)
        if is_for_port and rank not in self.real:
            hint = "a scripted peer `writes`, `closes` or `stops reading`"
            raise IllegalStepError(step, f"rank {rank} is scripted, and makes no calls", hint)
        if not is_for_port and rank in self.real:
            hint = "the port's steps are `send`, `recv`, `allreduce` and `close`"
            raise IllegalStepError(step, f"rank {rank} is the port, not a scripted peer", hint)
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
        self._worlds += 1
        self._is_open = True
        self._start(world)
        if world.port:
            return []
        joining = PendingCall(0, "coordinator", world.line)
        joining.reads = [self.streams[worker, 0].claim(joining) for worker in self.workers]
        return [self._queue(joining)]

    def _join(self, step: Join, worker: int) -> Effect:
        if worker not in self._unconnected:
            hint = "all workers join at the first call, or when a peer ends or changes its reading"
            raise IllegalStepError(
                step, f"rank {worker} has joined already, or is not a worker of this port", hint
            )
        is_real, size = worker in self.real, self.world.size
        if is_real and (step.announces, step.up_to) != (None, None):
            raise IllegalStepError(
                step, "only a scripted worker can join `as rank` or `up to byte`"
            )
        if step.announces not in (None, 0, size, size + 1):
            cause = f"only the ranks 0, {size} and {size + 1} make this join fail for certain"
            raise IllegalStepError(step, cause)
        if (step.up_to or 0) > 3:
            raise IllegalStepError(step, "a rank has 4 bytes, so it can stop at byte 0 to 3")
        behind = self._behind_unfinished_rank + 1 if self._workers_inside_rank() else 0
        if behind > _SMALLEST_BACKLOG:
            cause = (
                "a coordinator that waits inside a rank may have no room for this many connections"
            )
            raise IllegalStepError(step, cause)
        self._behind_unfinished_rank = behind
        if worker != self._unconnected[0]:
            self.circumstances.add("peer.index-follows-rank")
        self._unconnected.remove(worker)
        self._has_bad_rank |= step.announces is not None
        stream = self.streams[worker, 0]
        message = stream.append(worker if step.announces is None else step.announces)
        if is_real:
            return [self._queue(PendingCall(worker, "worker", step.line, writes=[message]))], []
        return [], [self._write_up_to(message, step.up_to)]

    def _write(self, step: Write, peer: int) -> list[Piece]:
        stream = self.streams[peer, self.port_rank]
        unfinished = stream.unfinished
        sizes = [frame_bytes(values.length) for values in step.frames]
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
            self.backlog_frames, self.calls_before_backlog = len(stream.unclaimed), self.calls
        whole = [self._write_up_to(message, None) for message in messages[:-1]]
        return [*whole, self._write_up_to(messages[-1], step.up_to)]

    def _write_up_to(self, message: ModelMessage, up_to: int | None) -> Piece:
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
            call.total = Sum(call.own, call.reads) if call.is_round and rank == 0 else None
            call.writes = [
                self.streams[rank, other].append(call.total or call.own) for other in peers
            ]
        for message in call.writes:
            message.is_of_round = call.is_round
            receiver = message.stream.receiver
            # A peer that is gone answers a write with a reset.
            if self.is_gone(receiver, rank):
                self.streams[receiver, rank].is_lossy = True
        if call.is_round and self.is_scripted:
            self._unsettled_rounds.append(call)
        return self._queue(call)

    def _require_possible(self, step: Call, rank: int, peer: int) -> None:
        peers = self.peers_of(rank)
        if step.peers and peer not in peers:
            hint = f"for a call with a bad peer index, write `index {len(peers)}`"
            raise IllegalStepError(step, f"rank {peer} is not a peer of rank {rank}", hint)
        if step.bad_index is not None and step.bad_index < len(peers):
            cause = f"index {step.bad_index} is in range"
            raise IllegalStepError(step, cause, f"write its rank, {peers[step.bad_index]}")
        if rank in self._aggregating and step.verb not in ("aggregate", "close"):
            raise IllegalStepError(
                step, "once the aggregator is in use, only `aggregate` and `close` may follow"
            )
        if step.verb == "close" and not self.is_scripted:
            raise IllegalStepError(
                step, "where every rank is real, each closes after its last call"
            )
        if step.verb == "close" and self.missing_writes():
            raise self._deadlock(self.queues[rank][0])
        self._drop_settled_rounds()
        if step.verb == "recv" and step.peers and self._unsettled_rounds:
            cause = "an earlier round has failed or still may, so the next frame is not known"
            raise IllegalStepError(step, cause, "let the peers write that round's frames first")
        if step.values and not self.is_scripted:
            self._require_room(step, frame_bytes(step.values.length))

    def _require_room(self, step: Step, more: int) -> None:
        if more + sum(stream.backlog for stream in self.streams.values()) > MOST_BYTES_WAITING:
            cause = f"more than {MOST_BYTES_WAITING // 2**20} MiB would be waiting to be read"
            raise IllegalStepError(step, cause)

    def _set_reading(self, step: Read, peer: int) -> None:
        stream = self.streams[self.port_rank, peer]
        if self.is_gone(peer, self.port_rank):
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
        port = self.port_rank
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
        if not self.is_joined and self._workers_inside_rank():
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
            raise IllegalStepError(fault, "a fault needs `port is every rank`")
        if route not in self.streams:
            raise IllegalStepError(
                fault, f"no bytes go from rank {fault.sender} to rank {fault.receiver}"
            )
        if fault.is_in_rank and fault.sender not in self._unconnected:
            raise IllegalStepError(
                fault, f"rank {fault.sender} does not announce its rank after this line"
            )
        if fault.kind in ("stop", "kill") and fault.number not in route:
            raise IllegalStepError(
                fault, f"rank {fault.number} is at neither end of this connection"
            )
        if fault.kind in ("chop", "throttle") and not fault.number:
            raise IllegalStepError(fault, f"`{fault.kind}` needs pieces of at least 1 byte")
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
            # A close with bytes unread resets the connection, which may destroy frames in flight.
            if stream.unclaimed and not self.is_scripted:
                cause = f"rank {stream.receiver} never reads a frame of rank {stream.sender}"
                raise ScenarioError(f"in this world, {cause}", line=self.world.line)
        self._is_open = False

    def _array(self, values: Values) -> Array:
        return Array(values, next(self._serials))

    def _queue(self, call: PendingCall) -> PendingCall:
        self.queues[call.rank].append(call)
        return call
