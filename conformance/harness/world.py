"""Provides the world of a case, which starts adapters and scripted peers and ends them afterwards.

A case runs as one or more *scenes*. Each scene has its own TCP ports, scripted peers and recorded
events. `finish` ends a scene that passed and keeps its adapters for the next scene. `clear` ends a
scene and its adapters too.

A *lane* is the name of an adapter or a peer in the recorded events, such as "rank 0".
"""

import errno
import itertools
import socket
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Self
from weakref import WeakSet

from conformance.harness.rank import START_FACTOR, AdapterCall, Rank
from conformance.harness.winding_down import wind_down
from conformance.model.ending import ProcessEnding
from conformance.model.events import Connected, Recorder, Reused
from conformance.model.implementation import Implementation
from conformance.model.violation import Check, Violation, ViolationError, fail
from conformance.network.accept import Listener
from conformance.network.dial import Dialler
from conformance.network.peer import ScriptedPeer
from conformance.spec.arrays import Bits, noise, quick_noise
from conformance.spec.decoder import Decoder
from conformance.spec.rules import MAX_WORLD_SIZE
from conformance.system.exits import await_exits, patience_for
from conformance.system.leases import Ports
from conformance.system.limits import require_descriptors
from conformance.system.loop import Loop
from conformance.system.pool import Pool
from conformance.system.processes import AdapterProcess

LOOPBACK = "127.0.0.1"
_ATTEMPTS = 4
_ARRAYS_BEFORE_QUICK_NOISE = 100


class World:
    """The processes, sockets and event loop of one case."""

    _peer_class = ScriptedPeer

    def __init__(
        self, implementation: Implementation, role: str, timeout: float, *, thorough: bool = False
    ) -> None:
        self.implementation = implementation
        self.role = role
        self.thorough = thorough
        # A remark for the report, about something that the case tolerated.
        self.note: str | None = None
        # The (peer state, call) pairs that this world's scenarios have covered.
        self.pairs: set[tuple[str, str]] = set()
        # `on_log` gets a lane and a line of its log. `on_greeted` gets a lane and a description of
        # its processes.
        self.on_log: Callable[[str, str], None] | None = None
        self.on_greeted: Callable[[str, str], None] | None = None
        # This is called for each process that ends badly, possibly after the world has closed.
        self.on_bad_end: Callable[[ProcessEnding], None] = lambda ending: None
        # Adapters are given `told_host`. Scripted peers use the addresses that it may resolve to.
        self.told_host, self.scripted_hosts = LOOPBACK, [LOOPBACK]
        self.pool, self.ports, self.recorder = Pool(), Ports(), Recorder()
        self.loop = Loop(timeout, self.pool)
        self.loop.own_delay = self._own_delay
        self.dialler = Dialler(self.loop)
        self._ranks: dict[AdapterProcess, Rank] = {}
        # This holds every process that the world has used, until the process is garbage collected.
        self.started: WeakSet[AdapterProcess] = WeakSet()
        # This scene has told these processes to exit, and they may still be running.
        self._retired: list[AdapterProcess] = []
        self._patience = patience_for(timeout)
        self._peers: list[ScriptedPeer] = []
        self._unclaimed: list[ScriptedPeer] = []
        self._listener: Listener | None = None
        self._joining: AdapterCall | None = None
        self._seeds = itertools.count(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.clear()
        self.loop.close()

    @property
    def port(self) -> int:
        return self.ports.current

    @property
    def address(self) -> str:
        return f"{self.told_host}:{self.port}"

    def fresh(self, length: int) -> Bits:
        """Return values that this case has not used, so that stale values cannot pass for them."""
        seed = next(self._seeds)
        return (noise if seed < _ARRAYS_BEFORE_QUICK_NOISE else quick_noise)(length, seed)

    def keep_buffers_small(self, small: bool = True) -> None:
        """Give small kernel buffers to the connections that are made from now on."""
        self.dialler.small_buffers = small

    def move_to_new_port(self) -> None:
        self._stop_listening()
        self.ports.lease_another()

    def spawn(self, name: str) -> Rank:
        return self.spawn_all([(name, self.implementation)])[0]

    def spawn_all(self, wanted: Sequence[tuple[str, Implementation]]) -> list[Rank]:
        """Return an adapter for each name and implementation, greeted and with no transport."""
        greeted = list(self._ranks.values())
        ranks = [self.launch(name, implementation) for name, implementation in wanted]
        greetings = [
            rank.hello() for rank in ranks if not (rank in greeted or rank.process.cases_passed)
        ]
        for greeting in greetings:
            greeting.expect_ok(START_FACTOR * len(greetings))
            greeting.rank.process.find_family()
            if self.on_greeted:
                self.on_greeted(greeting.rank.name, greeting.rank.process.activity.roster())
        return ranks

    def launch(self, name: str, implementation: Implementation) -> Rank:
        """Start or reuse an adapter, without greeting it."""
        process = self.acquire(implementation)
        process.lane = self.recorder.new_lane(name)
        if process in self._ranks or process.cases_passed:
            self.recorder.add(Reused(process.lane))
        if process not in self._ranks:
            self._ranks[process] = Rank(process, self.loop, self.recorder, self.on_log)
        return self._ranks[process]

    def acquire(self, implementation: Implementation) -> AdapterProcess:
        process = self.pool.acquire(implementation)
        known = implementation.exit_patience
        process.patience = self._patience if known is None else known
        process.on_bad_end = self.on_bad_end
        self.started.add(process)
        return process

    def dismiss(self, rank: Rank) -> None:
        """End an adapter that has answered `close`.

        It gets at most half a timeout to exit, so that a peer that waits for it does not time out.
        """
        del self._ranks[rank.process]
        rank.abandon()
        self._retired.append(rank.process)
        self.pool.retire(rank.process, within=self.loop.timeout * self.loop.wait_scale / 2)

    def start_coordinator(self, world_size: int, rank: Rank | None = None) -> AdapterCall:
        if world_size <= MAX_WORLD_SIZE:
            require_descriptors(world_size)
        rank = rank or self.spawn("rank 0")
        self._joining = rank.request("coordinator", self.address, world_size)
        return self._joining

    def start_worker(self, number: int, world_size: int, rank: Rank | None = None) -> AdapterCall:
        rank = rank or self.spawn(f"rank {number}")
        return rank.request("worker", self.address, number, world_size)

    def scripted_worker(self, rank: int) -> ScriptedPeer:
        peer = self.connect(f"scripted {rank}")
        peer.announce(rank)
        return peer

    def late_worker(self, rank: int) -> ScriptedPeer | None:
        """Connect and announce a rank. Return None if the join has ended, as it legally may."""
        peer = self.try_to_connect(f"scripted {rank}")
        if peer:
            peer.announce(rank)
        return peer

    def connect(self, name: str) -> ScriptedPeer:
        """Connect to the joining coordinator, without announcing a rank."""
        peer = self.try_to_connect(name)
        if peer is None:
            assert self._joining is not None
            self._joining.expect_waiting(f"for {name} to connect")
        assert peer is not None
        return peer

    def try_to_connect(self, name: str) -> ScriptedPeer | None:
        """Connect like `connect`, but return None if the join ends first."""
        assert self._joining is not None, "start the coordinator first"
        require_descriptors(len(self._peers))
        connection = self.dialler.dial(self.scripted_hosts, self.port, self._joining.has_replied)
        return self._add_peer(name, connection, from_worker=False) if connection else None

    def listen(self) -> None:
        """Listen as a scripted coordinator. `accepted` returns the connections."""

        def admit(connection: socket.socket) -> None:
            self._unclaimed.append(self._add_peer("scripted 0", connection, from_worker=True))

        self._listener = Listener(
            self.loop,
            self.scripted_hosts[0],
            self.port,
            admit,
            small_buffers=self.dialler.small_buffers,
        )

    def accepted(self) -> ScriptedPeer:
        """Return the next connection. Call this after a worker has reported that it joined."""
        if not self.loop.wait(lambda: self._unclaimed):
            seen = f"no connection came in {self.loop.last_wait}"
            fail(Check.CONNECTION, "hang", "the worker's connection", seen)
        return self._unclaimed.pop(0)

    def expect_no_connection(self, expected: str) -> None:
        if self.loop.await_idle(until=lambda: self._unclaimed):
            fail(Check.NO_CONNECTION, "wrong", expected, "a connection came")

    def attempt(self, body: Callable[[], object]) -> Violation | None:
        """Run the body as a whole case: `examine` it, and then end its processes and sockets.

        Each try gets the same values from `fresh`. With `--reuse`, the processes of a body that
        passed are kept for later cases.
        """

        def from_the_start() -> None:
            self.note, self._seeds = None, itertools.count(1)
            body()
            self._pass_on()

        try:
            return self.examine(from_the_start)
        finally:
            # `examine` does not clear the world after a pass, a skip or an unexpected exception.
            self.clear()

    def examine(self, body: Callable[[], object]) -> Violation | None:
        """Run the body and return its violation, if any. Retry if the host may be to blame.

        A failure clears the world. After a pass, the processes stay for the next body.
        """
        for _ in range(_ATTEMPTS):
            self.ports.was_stolen = self.ports.may_have_clashed = False
            # Reading the clock notes any earlier suspension, which must not count against this try.
            self.loop.clock.now()
            self.loop.clock.was_suspended = False
            violation = None
            try:
                body()
                return None
            except (ViolationError, AssertionError) as error:
                violation = self.violation_of(error)
            except OSError as error:
                self.clear()
                if self.ports.was_stolen or error.errno == errno.EADDRINUSE:
                    continue
                raise
            self.clear()
            if not self.is_in_doubt(violation):
                return violation
        if violation and not self.ports.was_stolen:
            return violation
        raise OSError(f"another program took the port {_ATTEMPTS} times in a row")

    def is_in_doubt(self, violation: Violation) -> bool:
        """Return True if the host may have caused this violation. Call `clear` first."""
        # The port's deadline may have passed while the suite was suspended.
        was_late = self.loop.clock.was_suspended and violation.kind in ("error", "hang")
        return self.ports.was_stolen or self.ports.may_have_clashed or was_late

    def violation_of(self, error: ViolationError | AssertionError) -> Violation:
        """Return the error's violation, adding the events and logs so far if it has no events."""
        violation = (
            error.violation if isinstance(error, ViolationError) else _violation_of_assertion(error)
        )
        if violation.events:
            return violation
        log = self.log() or violation.log
        return replace(violation, events=tuple(self.recorder.events), log=log)

    def log(self) -> str:
        """Return an excerpt of each adapter's log. Adapters that exited badly come first."""
        processes = sorted(
            self.processes(), key=lambda process: process.was_killed or not process.exit_status()
        )
        logs = {process.lane: process.log.excerpt() for process in processes}
        return "\n".join(f"{name}:\n{log}" for name, log in logs.items() if log)

    def processes(self) -> list[AdapterProcess]:
        """Return this scene's processes, after reading what the running adapters have logged."""
        for rank in self._ranks.values():
            rank.drain()
        return [*self._retired, *self._ranks]

    def finish(self) -> None:
        """End a scene that passed, and keep its processes for the next scene.

        Each adapter must still answer `close`, which catches one that died right after its last
        reply.
        """
        self._hang_up()
        self._discard(
            [rank for rank in self._ranks.values() if rank.pending or not rank.is_attached]
        )
        used = [rank for process, rank in self._ranks.items() if not self.pool.is_idle(process)]
        closings = [rank.close() for rank in used]
        for closing in closings:
            closing.wait()
        for rank in self._ranks.values():
            rank.check_health()
        for rank in used:
            self.pool.release(rank.process)
        self._next_scene()

    def again(self) -> Self:
        """Call `finish` and return this world, ready for another scene."""
        self.finish()
        return self

    def clear(self) -> None:
        """End the scene and all its processes, and note whether another program took a TCP port."""
        reply = self._joining.reply if self._joining and not self._peers else None
        self._hang_up()
        self._discard(list(self._ranks.values()))
        if self._retired and self.ports.have_listener():
            await_exits(self._retired)
        self.ports.check_for_stolen_ports(join_failed=bool(reply and reply.status == "error"))
        self._next_scene()

    def _pass_on(self) -> None:
        """Keep the processes that are fit for reuse as spares for later cases."""
        for process in list(filter(self.pool.can_pass_on, self._ranks)):
            self._ranks.pop(process).abandon()
            self.pool.pass_on(process)

    def _own_delay(self) -> tuple[float, float]:
        """Return how long the pending calls are known to sleep and to compute, in seconds."""
        pending = [rank.pending.verb for rank in self._ranks.values() if rank.pending]
        # With no call pending, only a background reader can be at work, so use the delay of `recv`.
        verbs = pending or ["recv"]
        return (
            max(self.implementation.sleeps.get(verb, 0.0) for verb in verbs),
            max(self.implementation.computes.get(verb, 0.0) for verb in verbs),
        )

    def _next_scene(self) -> None:
        self.ports.release()
        self.recorder.clear()
        self._joining, self._retired = None, []

    def _hang_up(self) -> None:
        for peer in self._peers:
            peer.abort()
        self._peers, self._unclaimed = [], []
        self._stop_listening()

    def _stop_listening(self) -> None:
        if self._listener is not None:
            self._listener.close()
            self._listener = None

    def _discard(self, ranks: list[Rank]) -> None:
        """Close the adapters that can still answer, and let them exit. Kill the others."""
        leaving = [rank for rank in ranks if self.pool.is_idle(rank.process) and rank.can_serve]
        try:
            leaving += wind_down(self.loop, [rank for rank in ranks if rank not in leaving])
        finally:
            for rank in ranks:
                del self._ranks[rank.process]
                rank.abandon()
            self.pool.kill(rank.process for rank in ranks if rank not in leaving)
            for rank in leaving:
                self._retired.append(rank.process)
                self.pool.retire(rank.process)
        if not self.loop.has_deadlines:
            # Under `--debug`, the next adapter may need the same TCP port for its debugger.
            await_exits(self._retired)

    def _add_peer(self, name: str, connection: socket.socket, *, from_worker: bool) -> ScriptedPeer:
        lane = self.recorder.new_lane(name)
        self.recorder.add(Connected(lane, self.port))
        decoder = Decoder(from_worker=from_worker)
        self._peers.append(self._peer_class(lane, connection, decoder, self.loop, self.recorder))
        return self._peers[-1]


def _violation_of_assertion(error: AssertionError) -> Violation:
    """Turn a failed `assert` in a case into a violation by the port.

    An `assert` that fails elsewhere in the suite is a bug in the suite, and is raised again.
    """
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module = frame.f_globals["__name__"]
    if module.startswith("conformance.") and not module.startswith("conformance.cases."):
        raise error
    source = traceback.extract_tb(error.__traceback__)[-1].line
    return Violation(Check.ASSERTION, "wrong", f"`{source}` to hold", str(error) or "it is false")
