"""Random scenarios for one port among scripted peers.

Each scenario turns on a random subset of the vocabulary, and has a few lengths of its own. A
mixture of everything would hide the faults that need one thing to pile up, or to be absent. Steps
are tried on the model, and those that it refuses are dropped.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from random import Random

from conformance.network.buffers import BEYOND_SMALL_BUFFERS
from conformance.scenario.editing import compact
from conformance.scenario.model import Model
from conformance.scenario.parsing import ScenarioError
from conformance.scenario.steps import (
    Call,
    End,
    Ending,
    Join,
    NewWorld,
    Read,
    Reading,
    Scenario,
    Step,
    Values,
    Wait,
    Write,
    allreduce,
    bad_call,
    close,
    frame_bytes,
    only,
    recv,
    send,
    writes,
)

# People size their chunks and buffers in these, in bytes or in elements.
_ROUND_SIZES = (1000, 1024, 1460, 4096, 10_000, 2**14, 2**15, 2**16, 100_000, 2**17, 2**18, 10**6)
# A step costs about as much time as this many elements do.
_ELEMENTS_IN_A_STEP = 4_000


def scripted_scenario(random: Random, role: str, effort: int) -> Scenario:
    """`effort` is about the number of steps that it may take, with long arrays counting as many."""
    return _Author(random, role, effort).write()


def random_length(random: Random, most: int) -> int:
    kind = random.random()
    if kind < 0.35:
        length = random.randrange(9)
    elif kind < 0.6:
        length = random.randrange(2 ** random.randint(4, most.bit_length() + 4))
    else:
        sizes = [size for size in _ROUND_SIZES if size <= 4 * most] or [64]
        whole = random.choice(sizes) * random.choice([1, 1, 2, 3, 4]) // random.choice([1, 4, 4])
        # With its count or without, the frame ends at such a size or beside it.
        length = whole + random.choice([-2, -1, -1, 0, 0, 0, 1])
    return length if length <= most else random_length(random, most)


class _Author:
    def __init__(self, random: Random, role: str, effort: int) -> None:
        self._random, self._role, self._effort = random, role, effort
        self._model, self._steps = Model(), list[Step]()
        self._left = effort * _ELEMENTS_IN_A_STEP
        self._port = 0
        self._lengths = [0]
        self._calls = self._some([self._send, self._recv, self._round], least=1)
        self._calls += [self._bad_call] * self._maybe(0.2)
        self._states = self._some(
            [self._write_ahead, self._write_part, self._stall, self._read_slowly, self._leave]
        )
        self._splits, self._bursts, self._crowds, self._waits, self._spoils, self._patterns = (
            self._maybe(chance) for chance in (0.5, 0.4, 0.5, 0.5, 0.25, 0.25)
        )

    def write(self) -> Scenario:
        for _ in range(self._random.choice([0, 0, 0, 0, 1, 2])):
            if self._role == "coordinator" and self._maybe(0.4):
                self._fail_a_join()
            else:
                self._live(self._random.randint(1, 4), self._random.choice([self._role, "other"]))
        self._live(self._random.randint(3, 16), self._role)
        return compact(tuple(self._steps))

    # Worlds

    def _live(self, moves: int, role: str) -> None:
        random = self._random
        self._begin(role)
        for _ in range(moves):
            if self._left <= 0:
                break
            if self._states and self._maybe(0.4):
                change = random.choice(self._states)
                for peer in self._group():
                    change(peer)
                if self._waits and self._maybe(0.5):
                    self._add(Wait())
            else:
                self._make_calls()
        self._pay()
        if self._maybe(0.4):
            self._add(close(self._port))
        for move in self._model.moves(()):
            self._model.apply(*move)

    def _begin(self, role: str, *, bad_rank: bool = False) -> None:
        random = self._random
        is_coordinator = role == "coordinator" or (role == "other" and self._role == "worker")
        size = random.choice([2, 3, 3, 4, 4, 5, 6])
        if self._crowds and self._maybe(0.5):
            size = min(random.choice([10, 11, 18, 19, 35, 67]), max(self._effort // 4, 10))
        self._port = 0 if is_coordinator else random.randrange(1, size)
        most = min(max(self._left, 0) // (size if is_coordinator else 2), 2**21)
        self._lengths = [random_length(random, most + 8) for _ in range(random.randint(1, 3))]
        has_slow_readers = self._stall in self._states or self._read_slowly in self._states
        if has_slow_readers and most >= BEYOND_SMALL_BUFFERS // 2:
            self._lengths.append(random.choice([most, BEYOND_SMALL_BUFFERS]))
        self._add(NewWorld(size, self._port, has_slow_readers and self._maybe(0.8)))
        if not is_coordinator:
            return
        self._left -= size * _ELEMENTS_IN_A_STEP
        if bad_rank or self._maybe(0.3):
            workers = random.sample(range(1, size), random.randint(1, min(size - 1, 5)))
            for worker in workers:
                announces = random.choice([0, size, size + 1]) if bad_rank else None
                up_to = random.choice([None, 0, 1, 2, 3]) if self._splits else None
                self._add(Join(only(worker), announces if worker == workers[-1] else None, up_to))
                if worker not in self._model.unconnected and self._maybe(0.3):
                    self._add(writes(worker, self._values()))

    def _fail_a_join(self) -> None:
        self._begin("coordinator", bad_rank=True)
        for move in self._model.moves(()):
            self._model.apply(*move)

    # Calls

    def _make_calls(self) -> None:
        """One kind of call on a group of peers: once, or in a burst."""
        call, group = self._random.choice(self._calls), self._group()
        turns = self._random.choice([2, 3, 5, 9, 17, 40, 70, 140, 300]) if self._bursts else 1
        values, is_uniform = self._values(), self._maybe(0.6)
        is_ahead = self._maybe(0.5)
        for _ in range(turns if self._maybe(0.5) else 1):
            for peer in group[:1] if call == self._round else group:
                if self._left > 0:
                    call(peer, values if is_uniform else self._values(), is_ahead)

    def _send(self, peer: int, values: Values, is_ahead: bool) -> None:
        self._add(send(self._port, peer, values))

    def _recv(self, peer: int, values: Values, is_ahead: bool) -> None:
        stream = self._model.streams[peer, self._port]
        if is_ahead and not stream.unclaimed:
            self._add(writes(peer, values))
        if self._add(recv(self._port, peer)):
            self._deliver([peer], values)

    def _round(self, peer: int, values: Values, is_ahead: bool) -> None:
        peers = list(self._peers)
        streams = [self._model.streams[other, self._port] for other in peers]
        if self._model.has_failed_round and not any(stream.ending for stream in streams):
            return
        if waiting := [stream.unclaimed[0].length for stream in streams if stream.unclaimed]:
            values = replace(values, length=waiting[0])
        for other, stream in zip(peers, streams, strict=True):
            # Mostly, a frame of another length is out of the way first.
            while stream.unclaimed and stream.unclaimed[0].length != values.length:
                if (self._spoils and self._maybe(0.3)) or not self._add(recv(self._port, other)):
                    break
            if is_ahead and not (stream.unclaimed or stream.awaited):
                self._add(writes(other, values))
        self._add(allreduce(self._port, values))
        if self._maybe(0.5):
            self._random.shuffle(peers)
        self._deliver(peers, values)

    def _bad_call(self, peer: int, values: Values, is_ahead: bool) -> None:
        index = len(self._peers) + self._random.choice([0, 0, 1, 256, 2**16])
        self._add(bad_call(self._port, index, values if is_ahead else None))

    def _deliver(self, peers: list[int], values: Values) -> None:
        """Each peer writes what the calls wait for, and other things may happen meanwhile."""
        for peer in peers:
            if self._model.streams[peer, self._port].awaited and self._splits and self._maybe(0.4):
                self._add(writes(peer, values, up_to=self._cut(values.length)))
        if self._states and self._model.queues[self._port] and self._maybe(0.25):
            self._random.choice(self._states)(self._random.choice(self._peers))
        for peer in peers:
            stream = self._model.streams[peer, self._port]
            frames = [values] * len(stream.awaited)
            if frames and self._spoils and self._maybe(0.2 / len(peers)):
                frames[0] = Values(self._random.choice([0, values.length + 1, values.length // 2]))
            if not (frames or (stream.unfinished and stream.unfinished.reader)):
                continue
            up_to = None
            if self._write_part in self._states and self._maybe(0.2):
                frames.append(self._values())
                up_to = self._cut(frames[-1].length)
            elif self._write_ahead in self._states and self._maybe(0.2):
                frames.append(self._values())
            self._add(writes(peer, *frames, up_to=up_to))

    def _pay(self) -> None:
        for step in self._model.debts():
            self._add(step)

    # The states of a peer

    def _write_ahead(self, peer: int) -> None:
        count = self._random.choice([1, 1, 2, 3, 20, 70, 300] if self._bursts else [1, 1, 2])
        values = self._values()
        count = max(min(count, self._left // 4 // (values.length + 100)), 1)
        self._add(writes(peer, *[values] * count))

    def _write_part(self, peer: int) -> None:
        values = self._values()
        self._add(writes(peer, values, up_to=self._cut(values.length)))

    def _stall(self, peer: int) -> None:
        self._toggle_reading(peer, "stops reading")

    def _read_slowly(self, peer: int) -> None:
        self._toggle_reading(peer, "reads slowly")

    def _toggle_reading(self, peer: int, how: Reading) -> None:
        is_reading = self._model.streams[self._port, peer].reading == "reads again"
        self._add(Read(only(peer), how if is_reading else "reads again"))

    def _leave(self, peer: int) -> None:
        endings: list[Ending] = ["closes", "closes", "half-closes", "resets"]
        if self._maybe(0.4):
            self._write_part(peer)
        if self._add(End(only(peer), self._random.choice(endings))) and self._maybe(0.5):
            # Life after this failure is only tested if a call meets it.
            for _ in range(min(len(self._model.streams[peer, self._port].unclaimed), 3) + 1):
                self._add(recv(self._port, peer))

    # Choices

    @property
    def _peers(self) -> range:
        return self._model.peers_of(self._port)

    def _group(self) -> range:
        peers, random = self._peers, self._random
        if self._crowds and len(peers) > 2 and self._maybe(0.5):
            return random.choice([peers, peers[1:], peers[:-1], peers[::-1]])
        return only(random.choice(peers))

    def _values(self) -> Values:
        affordable = [length for length in self._lengths if length <= self._left]
        values = Values(self._random.choice(affordable or [3]))
        if not self._patterns:
            return values
        pattern = self._random.choice(["", "", "zeros", "edges"])
        return replace(values, pattern=pattern, seed=self._random.choice([None, None, 1]))

    def _cut(self, length: int) -> int:
        size = frame_bytes(length)
        cuts = [1, 2, 3, 4, 5, 8, size // 2, size - 4, size - 1, self._random.randrange(size)]
        return self._random.choice([cut for cut in cuts if 0 < cut < size])

    def _maybe(self, chance: float) -> bool:
        return self._random.random() < chance

    def _some(
        self, moves: Iterable[Callable[..., None]], least: int = 0
    ) -> list[Callable[..., None]]:
        every = list(moves)
        return self._random.sample(every, self._random.randint(least, len(every)))

    def _add(self, step: Step) -> bool:
        """Whether the model took it. It names one rank, so that it is taken whole or not at all."""
        with suppress(ScenarioError):
            for move in self._model.moves_of(step):
                self._model.apply(*move)
            self._steps.append(step)
            self._left -= _ELEMENTS_IN_A_STEP + self._elements(step)
            return True
        return False

    def _elements(self, step: Step) -> int:
        if isinstance(step, Call) and step.values:
            return step.values.length * (len(self._peers) if step.verb == "allreduce" else 1) // 2
        return sum(100 + values.length for values in step.frames) if isinstance(step, Write) else 0
