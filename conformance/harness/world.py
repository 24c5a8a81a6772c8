"""What a case is given: it starts adapters and scripted peers, and ends them all afterwards."""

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
    """A case may have several scenes, which share processes and nothing else."""

    _peer_class = ScriptedPeer

    def __init__(
        self, implementation: Implementation, role: str, timeout: float, *, thorough: bool = False
    ) -> None:
        self.implementation = implementation
        self.role = role
        self.thorough = thorough
        # Something that the case tolerated, for the report.
        self.note: str | None = None
        # The pairs of a peer's state and a call that its scenarios have met.
        self.pairs: set[tuple[str, str]] = set()
        # Each is given a rank's name: with a line of its log, and with its processes.
        self.on_log: Callable[[str, str], None] | None = None
        self.on_greeted: Callable[[str, str], None] | None = None
        # Hears of each process that ends badly, which may be after this world has closed.
        self.on_bad_end: Callable[[ProcessEnding], None] = lambda ending: None
        # The host that adapters are told, and the addresses that it may stand for.
        self.told_host, self.scripted_hosts = LOOPBACK, [LOOPBACK]
        self.pool, self.ports, self.recorder = Pool(), Ports(), Recorder()
        self.loop = Loop(timeout, self.pool)
        self.loop.own_delay = self._own_delay
        self.dialler = Dialler(self.loop)
        self._ranks: dict[AdapterProcess, Rank] = {}
        # Every process that it has started, for as long as that has not been disposed of.
        self.started: WeakSet[AdapterProcess] = WeakSet()
        # The processes that this scene has let go, and that may still be exiting.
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
        """Values that this case has not used, so that no stale ones can pass for them."""
        seed = next(self._seeds)
        return (noise if seed < _ARRAYS_BEFORE_QUICK_NOISE else quick_noise)(length, seed)

    def keep_buffers_small(self, small: bool = True) -> None:
        """On the connections that are made from now on."""
        self.dialler.small_buffers = small

    def move_to_new_port(self) -> None:
        self._stop_listening()
        self.ports.lease_another()

    def spawn(self, name: str) -> Rank:
        return self.spawn_all([(name, self.implementation)])[0]

    def spawn_all(self, wanted: Sequence[tuple[str, Implementation]]) -> list[Rank]:
        """Greeted adapters that hold no transport."""
        greeted = list(self._ranks.values())
        ranks = [self.launch(name, implementation) for name, implementation in wanted]
        greetings = [
            rank.hello() for rank in ranks if not (rank in greeted or rank.process.cases_passed)
        ]
        for greeting in greetings:
            greeting.expect_ok(START_FACTOR * len(greetings))
            greeting.rank.process.meet_family()
            if self.on_greeted:
                self.on_greeted(greeting.rank.name, greeting.rank.process.activity.roster())
        return ranks

    def launch(self, name: str, implementation: Implementation) -> Rank:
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
        """End an adapter that has answered `close`, soon enough for peers that wait for its end."""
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
        """A worker for a join that may legally have ended already."""
        peer = self.try_to_connect(f"scripted {rank}")
        if peer:
            peer.announce(rank)
        return peer

    def connect(self, name: str) -> ScriptedPeer:
        """Connect to the joining coordinator, and say nothing yet."""
        peer = self.try_to_connect(name)
        if peer is None:
            assert self._joining is not None
            self._joining.expect_waiting(f"for {name} to connect")
        assert peer is not None
        return peer

    def try_to_connect(self, name: str) -> ScriptedPeer | None:
        """As `connect`, but None if the join ends first."""
        assert self._joining is not None, "start the coordinator first"
        require_descriptors(len(self._peers))
        connection = self.dialler.dial(self.scripted_hosts, self.port, self._joining.has_replied)
        return self._add_peer(name, connection, from_worker=False) if connection else None

    def listen(self) -> None:
        """Play the coordinator's listener."""

        def admit(connection: socket.socket) -> None:
            self._unclaimed.append(self._add_peer("scripted 0", connection, from_worker=True))

        self._listener = Listener(self.loop, self.scripted_hosts[0], self.port, admit)
        if self.dialler.small_buffers:
            self._listener.keep_buffers_small()

    def accepted(self) -> ScriptedPeer:
        """The connection of a worker that has reported success."""
        if not self.loop.wait(lambda: self._unclaimed):
            seen = f"no connection came in {self.loop.last_wait}"
            fail(Check.CONNECTION, "hang", "the worker's connection", seen)
        return self._unclaimed.pop(0)

    def expect_no_connection(self, expected: str) -> None:
        if self.loop.await_idle(until=lambda: self._unclaimed):
            fail(Check.NO_CONNECTION, "wrong", expected, "a connection came")

    def attempt(self, body: Callable[[], object]) -> Violation | None:
        """Run the body and end all that it started; again if the host may have spoilt it."""

        def from_the_start() -> None:
            self.note, self._seeds = None, itertools.count(1)
            body()
            self._pass_on()

        try:
            return self.examine(from_the_start)
        finally:
            self.clear()

    def examine(self, body: Callable[[], object]) -> Violation | None:
        """As `attempt`, but a body that passes keeps its processes for the next."""
        for _ in range(_ATTEMPTS):
            self.ports.was_stolen = self.ports.may_have_clashed = False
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
        """Whether the host may be to blame. Ask once the world has been cleared."""
        # While the suite was suspended, a deadline of the port's may have passed.
        was_late = self.loop.clock.was_suspended and violation.kind in ("error", "hang")
        return self.ports.was_stolen or self.ports.may_have_clashed or was_late

    def violation_of(self, error: ViolationError | AssertionError) -> Violation:
        """The violation with the events and logs so far, unless it has its own already."""
        violation = (
            error.violation if isinstance(error, ViolationError) else _violation_of_assertion(error)
        )
        if violation.events:
            return violation
        log = self.log() or violation.log
        return replace(violation, events=tuple(self.recorder.events), log=log)

    def log(self) -> str:
        """An excerpt of each adapter's. Those that have died come first."""
        processes = sorted(
            self.processes(), key=lambda process: process.was_killed or not process.exit_status()
        )
        logs = {process.lane: process.log.excerpt() for process in processes}
        return "\n".join(f"{name}:\n{log}" for name, log in logs.items() if log)

    def processes(self) -> list[AdapterProcess]:
        """Those of this scene, with all that they have logged so far."""
        for rank in self._ranks.values():
            rank.drain()
        return [*self._retired, *self._ranks]

    def finish(self) -> None:
        """End a scene that went well, and keep its processes for the next.

        The `close` shows that each adapter outlived its last reply, an error above all.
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
        self.finish()
        return self

    def clear(self) -> None:
        """End everything now."""
        reply = self._joining.reply if self._joining and not self._peers else None
        self._hang_up()
        self._discard(list(self._ranks.values()))
        if self._retired and self.ports.have_listener():
            await_exits(self._retired)
        self.ports.check_for_strangers(join_failed=bool(reply and reply.status == "error"))
        self._next_scene()

    def _pass_on(self) -> None:
        for process in list(filter(self.pool.can_pass_on, self._ranks)):
            self._ranks.pop(process).abandon()
            self.pool.pass_on(process)

    def _own_delay(self) -> tuple[float, float]:
        pending = [rank.pending.verb for rank in self._ranks.values() if rank.pending]
        # Between calls, only a reader in the background is at work.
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
        """Close each that can still be closed, and let it exit. Kill the others."""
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
            # Each adapter may listen for its debugger on the same TCP port.
            await_exits(self._retired)

    def _add_peer(self, name: str, connection: socket.socket, *, from_worker: bool) -> ScriptedPeer:
        lane = self.recorder.new_lane(name)
        self.recorder.add(Connected(lane, self.port))
        self._peers.append(
            self._peer_class(
                lane, connection, Decoder(from_worker=from_worker), self.loop, self.recorder
            )
        )
        return self._peers[-1]


def _violation_of_assertion(error: AssertionError) -> Violation:
    """A case's `assert` judges the port. One in the suite's other layers is the suite's fault."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module = frame.f_globals["__name__"]
    if module.startswith("conformance.") and not module.startswith("conformance.cases."):
        raise error
    source = traceback.extract_tb(error.__traceback__)[-1].line
    return Violation(Check.ASSERTION, "wrong", f"`{source}` to hold", str(error) or "it is false")
