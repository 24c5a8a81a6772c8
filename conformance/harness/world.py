"""Everything that one case starts: processes, ports and scripted peers."""

import itertools
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Self

from conformance.harness.rank import START_FACTOR, Call, Rank
from conformance.harness.transcript import Transcript
from conformance.model.implementation import Implementation
from conformance.model.violation import Violation
from conformance.network.dial import Dialler
from conformance.network.peer import ScriptedPeer
from conformance.spec.arrays import Bits, noise
from conformance.system.leases import Lease, family_of
from conformance.system.loop import Loop
from conformance.system.processes import AdapterProcess, any_busy

LOOPBACK = "127.0.0.1"


class World:
    def __init__(self, implementation: Implementation, role: str, timeout: float) -> None:
        self.implementation = implementation
        self.role = role
        # The host that adapters are told, and the addresses that it may stand for.
        self.told_host, self.scripted_hosts = LOOPBACK, [LOOPBACK]
        self.loop = Loop(timeout, lambda: any_busy([rank.process for rank in self._started]))
        self.transcript = Transcript()
        self.peers: list[ScriptedPeer] = []
        self.port_was_stolen = False
        self.dialler = Dialler(self.loop)
        self._started: dict[Rank, Implementation] = {}
        self._seeds = itertools.count(1)
        self._idle: list[Rank] = []
        self._leases: list[Lease] = []
        self._listener: socket.socket | None = None
        self._unclaimed: list[ScriptedPeer] = []
        self._joining: Call | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if isinstance(error, Violation) and not error.transcript:
                self.attach_evidence(error)
        finally:
            self.clear()
            self.loop.close()

    @property
    def port(self) -> int:
        if not self._leases:
            self.move_to_new_port()
        return self._leases[-1].port

    @property
    def address(self) -> str:
        return f"{self.told_host}:{self.port}"

    def fresh(self, length: int) -> Bits:
        """Values that this case has not used, so that no stale ones can pass for them."""
        return noise(length, next(self._seeds))

    def move_to_new_port(self) -> None:
        self._stop_listening()
        self._leases.append(Lease())

    def spawn(self, name: str) -> Rank:
        return self.spawn_all([(name, self.implementation)])[0]

    def spawn_all(self, wanted: Sequence[tuple[str, Implementation]]) -> list[Rank]:
        """Greeted adapters that hold no transport."""
        ranks, greetings = [], []
        for name, implementation in wanted:
            rank = next((r for r in self._idle if self._started[r] == implementation), None)
            if rank is None:
                rank = self.launch(name, implementation)
                greetings.append(rank.hello())
            else:
                self._idle.remove(rank)
                rank.name, rank.transcript = name, self.transcript
                self.transcript.add(name, "is a process that has served before, up to a `close`")
            ranks.append(rank)
        for greeting in greetings:
            greeting.expect_ok(START_FACTOR * len(greetings))
        return ranks

    def launch(self, name: str, implementation: Implementation) -> Rank:
        rank = Rank(name, AdapterProcess(implementation), self.loop, self.transcript)
        self._started[rank] = implementation
        return rank

    def start_coordinator(self, world_size: int, rank: Rank | None = None) -> Call:
        rank = rank or self.spawn("rank 0")
        self._joining = rank.request("coordinator", self.address, world_size)
        return self._joining

    def start_worker(self, number: int, world_size: int, rank: Rank | None = None) -> Call:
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
        connection = self.dialler.dial(self.scripted_hosts, self.port, self._joining)
        return self._add_peer(name, connection) if connection else None

    def listen(self) -> None:
        """Play the coordinator's listener."""
        host = self.scripted_hosts[0]
        self._listener = socket.create_server((host, self.port), family=family_of(host))
        self._listener.setblocking(False)
        self.loop.watch(self._listener.fileno(), read=self._accept)

    def accepted(self) -> ScriptedPeer:
        """The connection of a worker that has reported success."""
        if not self.loop.wait(lambda: self._unclaimed):
            seen = f"none came in {self.loop.last_wait}"
            diagnosis = "the worker reports success without connecting"
            raise Violation("hang", "the worker's connection", seen, diagnosis)
        return self._unclaimed.pop(0)

    def has_connection_waiting(self) -> bool:
        self.loop.pause(0)
        return bool(self._unclaimed)

    def attach_evidence(self, violation: Violation) -> None:
        for rank in self._started:
            rank.drain()
        logs = {rank.name: rank.output.log_tail() for rank in self._started}
        violation.log = "\n".join(f"{name}:\n{log}" for name, log in logs.items() if log)
        violation.transcript = self.transcript.lines()
        violation.scripted = frozenset(self.transcript.scripted)

    def finish(self) -> None:
        """End a scene that went well, and keep its processes for the next.

        The `close` shows that each adapter outlived its last reply, an error above all.
        """
        idle = [rank for rank in self._started if rank.is_attached and rank.pending is None]
        self._dispose([rank for rank in self._started if rank not in idle])
        self._hang_up()
        for closing in [rank.close() for rank in idle if rank not in self._idle]:
            closing.wait()
        for rank in idle:
            rank.check_health()
        self._idle = idle
        self._next_scene()

    def again(self) -> Self:
        self.finish()
        return self

    def clear(self) -> None:
        """End everything now."""
        self._hang_up()
        self._idle = []
        self._dispose(list(self._started))
        self.port_was_stolen |= any(lease.taken_by_a_stranger() for lease in self._leases)
        self._next_scene()

    def _next_scene(self) -> None:
        while self._leases:
            self._leases.pop().release()
        self._joining = None
        self.transcript = Transcript()

    def _hang_up(self) -> None:
        for peer in self.peers:
            peer.abort()
        self.peers, self._unclaimed = [], []
        self._stop_listening()

    def _stop_listening(self) -> None:
        if self._listener is not None:
            self.loop.watch(self._listener.fileno())
            self._listener.close()
            self._listener = None

    def _dispose(self, ranks: list[Rank]) -> None:
        with ExitStack() as disposals:
            for rank in ranks:
                del self._started[rank]
                rank.detach()
                process = rank.process
                disposals.callback(process.dispose)
                process.kill()
                for fd in (process.input, process.output, process.errors):
                    self.loop.watch(fd)

    def _add_peer(self, name: str, connection: socket.socket) -> ScriptedPeer:
        self.peers.append(ScriptedPeer(name, connection, self.loop, self.transcript))
        return self.peers[-1]

    def _accept(self) -> None:
        assert self._listener is not None
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        self._unclaimed.append(self._add_peer("scripted 0", connection))
