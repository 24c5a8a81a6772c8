"""Carrying out an episode's faults, on its relays and its processes."""

import os
import signal
import socket
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import psutil

from conformance.harness.rank import Rank
from conformance.harness.world import World
from conformance.model.events import Event
from conformance.network.relay import BUFFER_BYTES, Flow, Relay
from conformance.network.timers import Timers
from conformance.tools.soak.history import History
from conformance.tools.soak.schedule import PIECES, Episode, Fault, Route, ends
from conformance.tools.soak.traffic import Traffic

# For a stop to interrupt a read before its bytes come.
_SIGNAL_SECONDS = 0.002


@dataclass(frozen=True, eq=False)
class Struck(Event):
    fault: Fault

    def __str__(self) -> str:
        return str(self.fault)


class Trouble:
    def __init__(self, world: World, episode: Episode, ranks: list[Rank]) -> None:
        self.traffic, self.history, self.timers = Traffic(episode), History(), Timers()
        # By worker.
        self.relays: dict[int, Relay] = {}
        self.killed: set[int] = set()
        self.struck: Counter[str] = Counter()
        self._world, self._episode, self._ranks = world, episode, ranks

    @property
    def moved_bytes(self) -> int:
        return sum(relay.up.delivered + relay.down.delivered for relay in self.relays.values())

    def flow(self, route: Route) -> Flow:
        worker, upward = route
        return self.relays[worker].up if upward else self.relays[worker].down

    def add_relay(self, worker: int, to_coordinator: socket.socket) -> None:
        self.relays[worker] = Relay(self._world.loop, self.timers, to_coordinator)
        for route in ((worker, True), (worker, False)):
            flow, sender = self.flow(route), self._ranks[ends(route)[0]]
            flow.inspect = partial(self.traffic.check, route, sender.name)
            for start, step in zip(self.traffic.starts[route], self._episode.steps, strict=True):
                for fault in step.faults:
                    if fault.route == route and fault.kind != "late":
                        self._arm(flow, start, step.message_bytes(route), fault)

    def note(self, fault: Fault) -> None:
        self.struck[fault.kind] += 1
        self._world.recorder.add(Struck("fault", fault))

    def dismiss(self, number: int) -> None:
        """For a rank that has closed its transport. To its peers, this is as good as a kill."""
        if number not in self.killed:
            self.killed.add(number)
            self._world.dismiss(self._ranks[number])

    def kill(self, number: int) -> None:
        if number in self.killed:
            return
        self.killed.add(number)
        rank = self._ranks[number]
        rank.abandon()
        # A wrapper's child may be in another process group, and hold the sockets.
        family = rank.process.family()
        rank.process.let_report_finish()
        rank.process.kill()
        for member in family:
            with suppress(psutil.Error):
                member.kill()

    def lift(self) -> None:
        for number in self.history.stopped:
            self._signal(number, signal.SIGCONT)
        for relay in self.relays.values():
            relay.reset()

    def _arm(self, flow: Flow, start: int, size: int, fault: Fault) -> None:
        strike = partial(self._strike, fault)
        if fault.offset < size:
            flow.at(start + fault.offset, strike)
        else:
            flow.at(start + size - 1, partial(self.timers.after, 0, strike))

    def _strike(self, fault: Fault) -> None:
        self.note(fault)
        worker, now = fault.route[0], time.monotonic()
        relay, flow = self.relays[worker], self.flow(fault.route)
        match fault.kind:
            case "delay":
                flow.hold(fault.seconds)
                flow.pace(BUFFER_BYTES, fault.seconds, PIECES)
            case "chop" | "throttle":
                flow.pace(fault.size, fault.seconds, PIECES)
            case "stall":
                flow.hold(fault.seconds)
            case "partition":
                # The ranks from this worker up are on the far side.
                for other in (it for number, it in self.relays.items() if number >= worker):
                    other.up.hold(fault.seconds)
                    other.down.hold(fault.seconds)
            case "stop":
                self.history.stopped.setdefault(fault.rank, now)
                self._signal(fault.rank, signal.SIGSTOP)
                self.timers.after(fault.seconds, partial(self._signal, fault.rank, signal.SIGCONT))
                flow.hold(_SIGNAL_SECONDS)
            case "reset":
                self._sever([0, worker], now)
                relay.reset()
            case "cut":
                self._sever([0, worker], now)
                relay.cut(flow)
            case "kill":
                # Its call may have failed and hung up already, with the reply yet to be read.
                call = self._ranks[fault.rank].pending
                neighbours = [0] if fault.rank else list(range(1, len(self._ranks)))
                self._sever(neighbours, call.request.time if call else now)
                self.kill(fault.rank)

    def _sever(self, numbers: list[int], when: float) -> None:
        for number in numbers:
            self.history.severed.setdefault(number, when)

    def _signal(self, number: int, which: signal.Signals) -> None:
        if number not in self.killed:
            # One that has died by itself is reported by the next wait.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._ranks[number].process.pid, which)
