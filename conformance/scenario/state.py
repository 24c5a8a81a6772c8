"""The model's state of one world, and the rule that decides which calls are due.

Each connection is two streams of messages, and each real rank has a queue of calls. A call at the
head of a queue is *due* once any correct port could end it with no further step of the scenario:
every message that it reads is whole or never will be, and every message that it writes is being
read or fits in the smallest buffers. A due call leaves its queue. Only a due call can hang.

model.py changes this state for each step, and then calls `_progress`.
"""

from collections import deque

from conformance.scenario.parsing import ScenarioError
from conformance.scenario.steps import NewWorld, Step, Values, only, writes
from conformance.scenario.streams import ModelMessage, ModelStream, PendingCall

# Any connection's buffers hold this much for a peer that is not reading.
_FITTING_BYTES = 2**13


class DeadlockError(ScenarioError):
    """A call is not yet due at a `close` or at the end of its world."""

    def __init__(self, call: PendingCall, cause: str, missing_writes: list[Step]) -> None:
        super().__init__(f"a correct port could wait for ever in this `{call.verb}`: {cause}")
        self.line = call.line
        self.missing_writes = missing_writes


class WorldState:
    def _start(self, world: NewWorld) -> None:
        self.world = world
        self.is_scripted = world.port is not None
        self.real = range(world.size) if world.port is None else only(world.port)
        # In a scripted world, this is the only real rank.
        self.port_rank = self.real[0]
        # A port that plays a worker never meets the other workers, so they are left out.
        self.workers = only(world.port) if world.port else range(1, world.size)
        routes = [route for worker in self.workers for route in ((worker, 0), (0, worker))]
        self.streams = {route: ModelStream(*route) for route in routes}
        self.queues: dict[int, deque[PendingCall]] = {rank: deque() for rank in self.real}
        self.has_failed_round = False
        # In a scripted world, a round stays here until it and all earlier rounds are sure to
        # succeed. Until then, it is unknown which frames they will consume.
        self._unsettled_rounds: deque[PendingCall] = deque()

    def peers_of(self, rank: int) -> range:
        return self.workers if rank == 0 else only(0)

    @property
    def scripted_peers(self) -> range:
        return self.peers_of(self.port_rank) if self.is_scripted else range(0)

    def is_gone(self, peer: int, rank: int) -> bool:
        """True if the peer has closed or reset its connection to the rank."""
        return self.streams[peer, rank].ending in ("closes", "resets")

    def is_inside_message(self, peer: int) -> bool:
        return self.streams[peer, self.port_rank].unfinished is not None

    def missing_writes(self) -> list[Step]:
        """Return the scripted peers' writes that the calls so far still wait for."""
        steps: list[Step] = []
        for peer in self.scripted_peers:
            stream = self.streams[peer, self.port_rank]
            if stream.ending:
                continue
            if stream.unfinished and stream.unfinished.reader:
                steps.append(writes(peer))
            for message in stream.awaited:
                own = message.reader.own if message.reader else None
                steps.append(writes(peer, Values(own.length if own else 3)))
        return steps

    def _progress(self) -> None:
        """Take every call that has become due off its queue."""
        before = None
        while True:
            for queue in self.queues.values():
                while queue and self._advance(queue[0]):
                    self._finish(queue.popleft())
            # Only among real ranks can one rank's call unblock another's, and need a further pass.
            if self.is_scripted:
                return
            backlogs = [stream.backlog for stream in self.streams.values()]
            state = [*map(len, self.queues.values()), *backlogs]
            if state == before:
                return
            before = state

    def _advance(self, call: PendingCall) -> bool:
        """Take the call as far as any correct port would get. Return True if the call ends."""
        if call.verb == "close":
            # A graceful close waits until its peers have seen the end.
            outward = (self.streams[call.rank, peer] for peer in self.peers_of(call.rank))
            return not any(map(self._is_stalled, outward))
        # Only a coordinator's round, which has a `total`, reads before it writes.
        if not call.total and not all(map(self._start_write, call.writes)):
            return False
        if not all(message.is_whole or message.stream.ending for message in call.reads):
            return False
        for message in call.reads:
            message.stream.take(message)
        if not call.total or call.must_fail:
            return True
        # A coordinator writes in any order, so one worker that does not read may hold up all.
        if not all(map(self._can_end_write, call.writes)):
            return False
        return all(map(self._start_write, call.writes))

    def _start_write(self, message: ModelMessage) -> bool:
        """Mark a real rank's message as written. Return True if the write can end."""
        stream = message.stream
        if not message.written:
            stream.write(message, message.size)
        if self.is_scripted and stream.reading == "reads again":
            stream.drain()
        return self._can_end_write(message)

    def _can_end_write(self, message: ModelMessage) -> bool:
        stream, reader = message.stream, message.reader
        if message.is_taken or stream.backlog + message.size - message.written <= _FITTING_BYTES:
            return True
        if self.is_scripted:
            return not self._is_stalled(stream)
        if self.is_gone(stream.receiver, stream.sender):
            return True
        # A coordinator's round reads in any order, so it may leave this message until last.
        if reader is None or reader.total or self.queues[reader.rank][0] is not reader:
            return False
        # A worker's round starts to read only once its own write has ended.
        return all(own.is_taken or own.stream.backlog <= _FITTING_BYTES for own in reader.writes)

    def _is_stalled(self, stream: ModelStream) -> bool:
        is_gone = self.is_gone(stream.receiver, stream.sender)
        return stream.reading == "stops reading" and not is_gone

    def _drop_settled_rounds(self) -> None:
        rounds = self._unsettled_rounds
        while rounds and all(frame.is_whole for frame in rounds[0].reads):
            if rounds[0].must_fail:
                return
            rounds.popleft()

    def _finish(self, call: PendingCall) -> None:
        call.is_due = True
        for message in call.reads:
            # Breaking this reference cycle frees the arrays as soon as the call has been judged.
            message.reader = None
        if not call.must_fail:
            self._drop_settled_rounds()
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
        if not self.is_scripted:
            # The player closes a real rank whose call has failed.
            for peer in self.peers_of(call.rank):
                self.streams[call.rank, peer].ending = "closes"

    def _deadlock(self, call: PendingCall) -> DeadlockError:
        blocked = [message for message in call.writes if not self._can_end_write(message)]
        missing = [frame for frame in call.reads if not (frame.is_whole or frame.stream.ending)]
        if missing and not any(message.written for message in blocked):
            does = "never finishes its frame" if missing[0].written else "writes it no frame"
            cause = f"rank {missing[0].stream.sender} {does}"
        elif blocked:
            cause = f"rank {blocked[0].stream.receiver} does not read"
        else:
            cause = "no peer reads"
        return DeadlockError(call, cause, self.missing_writes())
