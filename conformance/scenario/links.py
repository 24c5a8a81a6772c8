"""The relays between real ranks, and the faults that strike them."""

import os
import signal
import socket
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import psutil

from conformance.harness.rank import Rank
from conformance.harness.world import World
from conformance.model.events import Event
from conformance.network.relay import BUFFER_BYTES, Flow, Relay
from conformance.network.timers import Timers
from conformance.scenario.history import History
from conformance.scenario.printing import line_of
from conformance.scenario.steps import Fault
from conformance.scenario.streams import ModelMessage

# `delay`, `chop` and `throttle` each affect this many pieces.
PIECES = 8
_PAUSES = {"chop": 0.001, "throttle": 0.002}
# A stop holds the bytes back for this long, so that the signal interrupts a read that waits.
_SIGNAL_SECONDS = 0.002


@dataclass(frozen=True, eq=False)
class Struck(Event):
    """The line of a transcript that shows a fault as it strikes."""

    text: str

    def __str__(self) -> str:
        return self.text


class Links:
    """Holds one world's relays and timers, and signals or ends its real ranks."""

    def __init__(
        self, world: World, ranks: Mapping[int, Rank], history: History, tally: Counter[str]
    ) -> None:
        self.timers = Timers()
        # The key is the worker's rank.
        self.relays: dict[int, Relay] = {}
        # These ranks have been killed or dismissed.
        self.ended: set[int] = set()
        self._world, self._ranks, self._history, self._tally = world, ranks, history, tally

    @property
    def has_lost_a_rank(self) -> bool:
        relays = self.relays.values()
        return bool(self.ended) or any(relay.was_broken or relay.down.has_ended for relay in relays)

    def add_relay(self, worker: int, to_coordinator: socket.socket) -> Relay:
        self.relays[worker] = Relay(self._world.loop, self.timers, to_coordinator)
        return self.relays[worker]

    def has_delivered(self, message: ModelMessage) -> bool:
        flow = self._flow(message.stream.sender, message.stream.receiver)
        return flow is not None and flow.delivered >= message.start + message.size

    def arm(self, message: ModelMessage) -> None:
        """Schedule the message's faults. A fault beyond its last byte strikes after that byte."""
        flow = self._flow(message.stream.sender, message.stream.receiver)
        if flow is None:
            return
        for fault in message.faults:
            strike = partial(self._strike, fault, flow)
            if fault.offset < message.size:
                flow.at(message.start + fault.offset, strike)
            else:
                flow.at(message.start + message.size - 1, partial(self.timers.after, 0, strike))

    def dismiss(self, number: int) -> None:
        """End the process of a closed rank, and so any connection that it has left open."""
        if number not in self.ended:
            self.ended.add(number)
            self._world.dismiss(self._ranks[number])

    def kill(self, number: int) -> None:
        if number in self.ended:
            return
        self.ended.add(number)
        rank = self._ranks[number]
        rank.abandon()
        # A wrapper's child may be in another process group, and hold the sockets.
        family = rank.process.family()
        rank.process.let_report_finish()
        rank.process.kill()
        for member in family:
            with suppress(psutil.Error):
                member.kill()

    def shut_down(self) -> None:
        """Continue every stopped rank, and reset every relay."""
        for number in self._history.stopped:
            self._signal(number, signal.SIGCONT)
        for relay in self.relays.values():
            relay.reset()

    def _flow(self, sender: int, receiver: int) -> Flow | None:
        # One end is the coordinator, so the higher rank is the worker.
        relay = self.relays.get(max(sender, receiver))
        if relay is None:
            return None
        return relay.down if sender == 0 else relay.up

    def _strike(self, fault: Fault, flow: Flow) -> None:
        self._tally[fault.kind] += 1
        self._world.recorder.add(Struck("fault", line_of(fault)))
        worker, now = max(fault.sender, fault.receiver), time.monotonic()
        match fault.kind:
            case "delay":
                flow.hold(fault.seconds)
                flow.pace(BUFFER_BYTES, fault.seconds, PIECES)
            case "chop" | "throttle":
                flow.pace(fault.number, _PAUSES[fault.kind], PIECES)
            case "stall":
                flow.hold(fault.seconds)
            case "partition":
                for number, relay in self.relays.items():
                    if number >= worker:
                        relay.up.hold(fault.seconds)
                        relay.down.hold(fault.seconds)
            case "stop":
                self._history.stopped.setdefault(fault.number, now)
                self._signal(fault.number, signal.SIGSTOP)
                resume = partial(self._signal, fault.number, signal.SIGCONT)
                self.timers.after(fault.seconds, resume)
                flow.hold(_SIGNAL_SECONDS)
            case "reset":
                self._sever([0, worker], now)
                self.relays[worker].reset()
            case "cut":
                self._sever([0, worker], now)
                self.relays[worker].cut(flow)
            case "kill":
                # The rank's call may have failed and ended its connections already, with the reply
                # still unread. So the loss counts from the start of that call.
                call = self._ranks[fault.number].pending
                neighbours = list(self._ranks)[1:] if fault.number == 0 else [0]
                self._sever(neighbours, call.request.time if call else now)
                self.kill(fault.number)

    def _sever(self, numbers: list[int], when: float) -> None:
        for number in numbers:
            self._history.severed.setdefault(number, when)

    def _signal(self, number: int, which: signal.Signals) -> None:
        if number not in self.ended:
            # If the rank has died by itself, the next wait reports that.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._ranks[number].process.pid, which)
