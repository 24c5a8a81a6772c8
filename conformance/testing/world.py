"""The public part of the `world` fixture: one adapter among scripted peers that a test drives."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from conformance.harness import rank, world
from conformance.harness.expect import expect_end, expect_silence, take_frame
from conformance.harness.scripted_world import ScriptedWorld
from conformance.model.violation import ViolationError
from conformance.network.peer import ScriptedPeer
from conformance.reports.escaping import printable
from conformance.reports.transcript import transcript_of
from conformance.spec.arrays import Bits, bits, floats
from conformance.system.unpatched import LibraryPatches

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

_SHOWN_EVENTS = 40
# The harness runs in pytest's process, so each call lifts the user's patches of these packages.
# `-p` imports this module before any conftest.py can patch them.
PATCHES = LibraryPatches(
    *("builtins", "fcntl", "io", "multiprocessing", "os", "pathlib", "psutil", "resource"),
    *("select", "selectors", "signal", "socket", "subprocess", "tempfile", "time", "uuid"),
)


def _asserting(step: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Run a step without the user's patches, and turn a violation into an `AssertionError`."""

    @functools.wraps(step)
    def checked(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Returned:
        __tracebackhide__ = True
        try:
            with PATCHES.lifted():
                return step(*arguments, **keywords)
        except ViolationError as error:
            report = error.violation.report
            message = printable(f"{error} ({report.finding if report else error.violation.kind})")
        # Raising outside the handler keeps the harness's frames out of the user's traceback.
        raise AssertionError(message)

    return checked


class PortCall:
    """A call that the port is making. A crash or a hang fails the test, even in `error`."""

    def __init__(self, call: rank.AdapterCall) -> None:
        self._call = call

    @_asserting
    def result(self) -> NDArray[np.float32] | None:
        """Wait for the call to succeed. Return the values of a `recv` or an `allreduce`."""
        if self._call.verb in ("recv", "allreduce"):
            return floats(self._call.values())
        self._call.expect_ok()
        return None

    @_asserting
    def error(self) -> str:
        """Wait for an error, and return its message."""
        return self._call.expect_error()

    @_asserting
    def is_waiting(self) -> bool:
        """Return True if the call is still unfinished once the port has done all that it can."""
        return not self._call.rank.loop.await_idle(0.002, until=self._call.has_replied)


class Peer:
    """A scripted peer: a socket that the test drives in place of another rank."""

    def __init__(self, peer: ScriptedPeer) -> None:
        self._peer = peer

    @_asserting
    def send(self, values: ArrayLike) -> None:
        self._peer.send_frame(_flat(values))
        self._peer.settle()

    @_asserting
    def write(self, data: bytes) -> None:
        """Write any bytes. The port gets time to read them before the next write."""
        self._peer.write(bytes(memoryview(data)))
        self._peer.settle()

    @_asserting
    def recv(self) -> NDArray[np.float32]:
        """Wait for the port's next frame, and return its values."""
        return floats(take_frame(self._peer).copy())

    @_asserting
    def close(self) -> None:
        self._peer.close()

    @_asserting
    def wait_closed(self) -> None:
        """Wait until the port closes the connection. Unread bytes fail the test."""
        expect_end(self._peer)
        expect_silence(self._peer)


class WorldFixture:
    """The value of the `world` fixture. A new join closes the previous transport and its peers."""

    def __init__(self, inner: world.World) -> None:
        self._world = inner
        self._rank: rank.Rank | None = None
        self._takes_workers = False

    @_asserting
    def coordinator(self, world_size: int) -> list[Peer]:
        """Join the port as rank 0, and return the workers in rank order."""
        port = self._start_afresh("rank 0")
        joined = ScriptedWorld.join(self._world, world_size, rank=port, role="coordinator")
        return [Peer(peer) for peer in joined.peers]

    @_asserting
    def worker(self, rank: int, world_size: int) -> Peer:
        """Join the port as this rank, and return its coordinator."""
        if not 0 < rank < world_size:
            raise ValueError(f"a world of {world_size} has no worker of rank {rank}")
        port = self._start_afresh(f"rank {rank}")
        joined = ScriptedWorld.join(self._world, world_size, number=rank, rank=port, role="worker")
        return Peer(joined.peers[0])

    @_asserting
    def start_coordinator(self, world_size: int) -> PortCall:
        """Begin a join, for which you `connect` the workers yourself."""
        joining = self._world.start_coordinator(world_size, self._start_afresh("rank 0"))
        self._takes_workers = True
        return PortCall(joining)

    @_asserting
    def connect(self) -> Peer:
        """Return a peer that has connected to the joining coordinator and has sent nothing."""
        if not self._takes_workers:
            raise RuntimeError("there is no join to connect to: call start_coordinator first")
        return Peer(self._world.connect("scripted peer"))

    @_asserting
    def send(self, peer: int, values: ArrayLike) -> PortCall:
        return PortCall(self._idle_rank().send(peer, _flat(values)))

    @_asserting
    def recv(self, peer: int) -> PortCall:
        return PortCall(self._idle_rank().recv(peer))

    @_asserting
    def allreduce(self, values: ArrayLike) -> PortCall:
        return PortCall(self._idle_rank().allreduce(_flat(values)))

    @_asserting
    def close(self) -> PortCall:
        return PortCall(self._idle_rank().close())

    def _start_afresh(self, name: str) -> rank.Rank:
        self._world.finish()
        self._rank, self._takes_workers = self._world.spawn(name), False
        return self._rank

    def _idle_rank(self) -> rank.Rank:
        """Wait for any pending call, as an adapter makes only one at a time. Return the rank."""
        if self._rank is None:
            raise RuntimeError("join first: call coordinator, worker or start_coordinator")
        if self._rank.pending:
            self._rank.pending.wait()
        return self._rank


@_asserting
def finish(inner: world.World) -> None:
    """Check, after a test has passed, that the adapter did not die after its last reply."""
    inner.finish()


@_asserting
def evidence(inner: world.World) -> str:
    """Return the last events and the port's log, for the report of a failed test."""
    events = list(inner.recorder.events)
    lines = transcript_of(events[-_SHOWN_EVENTS:], len(events[:-_SHOWN_EVENTS]))
    lines += [f"| {line}" for line in inner.log().splitlines()]
    return printable("\n".join(lines))


def _flat(values: ArrayLike) -> Bits:
    return bits(values).ravel()
