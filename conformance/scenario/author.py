"""The vocabulary of generated scenarios: changes of a peer's state, and the calls that meet them.

Each step is tried on the model, and one that it refuses is dropped. A fault shows only if a call
meets the state that causes it, and a later check sees the harm. So calls mostly follow on a change
of state, and most worlds end by reading all that is left.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from random import Random
from typing import TypeVar, get_args

from conformance.network.buffers import BEYOND_SMALL_BUFFERS
from conformance.scenario.editing import compact
from conformance.scenario.lengths import (
    lengths_across_buffers,
    other_length,
    random_cut,
    random_length,
)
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
    only,
    recv,
    send,
    writes,
)
from conformance.scenario.streams import ModelStream

Item = TypeVar("Item")
# Of a peer, the values, and whether the peers' frames come before the call.
MakeCall = Callable[[int, Values, bool], None]
Change = Callable[[int, Random], None]

# What can happen to a peer's state. `Author.every_change` has the method for each.
CHANGES = ("writes ahead", "writes part", "fills a buffer", "stalls", "reads slowly", "leaves")
# A step takes about as long as this many elements do.
_ELEMENTS_IN_A_STEP = 4_000
# Each is just past a likely size of a table, a batch or a pool.
_BURSTS = (2, 3, 5, 9, 17, 33, 65, 130, 260, 520, 1_030, 2_100, 4_200)


class Author:
    """It turns on a random subset of the vocabulary. Its user may change that before it begins."""

    def __init__(self, random: Random, effort: int) -> None:
        """`effort` is about the number of steps, with a long array counting as many."""
        self._random, self._model, self._steps = random, Model(), list[Step]()
        self._left = effort * _ELEMENTS_IN_A_STEP
        self._port, self.lengths = 0, [0]
        self.every_call: dict[str, MakeCall] = {
            "send": self._send,
            "recv": self._recv,
            "allreduce": self._round,
        }
        self.every_change: dict[str, Change] = {
            "writes ahead": self._write_ahead,
            "writes part": self._write_part,
            "fills a buffer": self._fill_a_buffer,
            "stalls": self._stall,
            "reads slowly": self._read_slowly,
            "leaves": self._leave,
        }
        self.calls = self._some([*self.every_call.values()], least=1)
        if self._maybe(0.2):
            self.calls.append(self.bad_call)
        self.every_call |= {
            "bad send": lambda peer, values, _: self.bad_call(peer, values, is_ahead=True),
            "bad recv": lambda peer, values, _: self.bad_call(peer, values, is_ahead=False),
        }
        self.changes = self._some([*CHANGES])
        # While a call waits for a frame, the script pauses for this long.
        self.lateness = 0.0
        self.splits, self.bursts, self.spoils, self._patterns = (
            self._maybe(chance) for chance in (0.5, 0.5, 0.3, 0.25)
        )

    @property
    def scenario(self) -> Scenario:
        return compact(tuple(self._steps))

    # Worlds

    def begin(self, role: str, size: int, *, has_bad_rank: bool = False) -> None:
        random, steps_left = self._random, max(self._left // _ELEMENTS_IN_A_STEP, 0)
        self._port = 0 if role == "coordinator" else random.randrange(1, size)
        most = min(steps_left * _ELEMENTS_IN_A_STEP // (4 if self._port else 2 * size), 2**21)
        self.lengths = [random_length(random, most + 8) for _ in range(random.randint(1, 3))]
        if self._maybe(0.3):
            self.lengths.append(other_length(random, self.lengths[0]))
        has_slow_readers = "stalls" in self.changes or "reads slowly" in self.changes
        self.add(NewWorld(size, self._port, has_slow_readers))
        if self._port or not (has_bad_rank or self._maybe(0.3)):
            return
        workers = random.sample(range(1, size), random.randint(1, min(size - 1, 5)))
        for worker in workers:
            is_offender = has_bad_rank and worker == workers[-1]
            announces = random.choice([0, size, size + 1]) if is_offender else None
            up_to = random.choice([None, 0, 1, 2, 3]) if self.splits else None
            if self.add(Join(only(worker), announces, up_to)) and self._maybe(0.3):
                self.add(writes(worker, self._values()))

    def act(self) -> None:
        """Some peers change their state, and calls meet them or the others."""
        if self._left <= 0:
            return
        random, group = self._random, self._group()
        if not self.changes or self._maybe(0.3):
            self._make_calls(group)
            return
        for _ in range(random.choice([1, 1, 2])):
            self.change(random.choice(self.changes), group)
        others = [peer for peer in self.peers if peer not in group] or group
        for _ in range(random.choice([0, 1, 2, 2, 3])):
            if self._maybe(0.6):
                self.add(Wait())
            is_on_others = self._maybe(0.7 if len(group) > 1 else 0.4)
            self._make_calls([random.choice(others if is_on_others else group)])

    def change(self, change: str, group: Sequence[int]) -> None:
        """All peers of a group make the same choices, so that their states add up."""
        seed = self._random.getrandbits(32)
        for peer in group:
            self.every_change[change](peer, Random(seed))

    def check_everything(self) -> None:
        """Each frame that is left is read, the healthiest peers' first, and each call is made."""
        self._pay()
        streams = sorted(map(self._inward, self.peers), key=lambda it: bool(it.ending))
        for stream in streams:
            while stream.unclaimed and self.add(recv(self._port, stream.sender)):
                self._pay()
        self._send(streams[0].sender, Values(3), is_ahead=False)
        self._round(0, Values(3), is_ahead=True)

    def end(self) -> None:
        self._pay()
        if self._maybe(0.75):
            self.add(close(self._port))
        for move in self._model.moves(()):
            self._model.apply(*move)

    # Calls

    def _make_calls(self, group: Sequence[int]) -> None:
        """One kind of call: once, or in a burst of which the last may be unlike the others."""
        call, values = self._random.choice(self.calls), self._values()
        turns = self._burst(values) if self.bursts and self._maybe(0.6) else 1
        is_uniform, is_ahead = self._maybe(0.7), turns > 40 or self._maybe(0.4)
        for _ in range(min(turns, 3) if call == self.bad_call and self._maybe(0.8) else turns):
            for peer in group[:1] if call == self._round else group:
                call(peer, values if is_uniform else self._values(), is_ahead)
            if self._left <= 0 or self._inward(group[0]).failed_call:
                break
        if call == self._round and self.spoils and self._maybe(0.6):
            self.mismatch(values, is_own=self._maybe(0.4))
        elif turns > 1 and self._maybe(0.4):
            call(group[0], Values(other_length(self._random, values.length)), is_ahead)

    def _send(self, peer: int, values: Values, is_ahead: bool) -> None:
        self.add(send(self._port, peer, values))

    def _recv(self, peer: int, values: Values, is_ahead: bool) -> None:
        if is_ahead and not self._inward(peer).unclaimed:
            self.add(writes(peer, values))
        if self.add(recv(self._port, peer)):
            self._deliver([peer], values)

    def _round(self, peer: int, values: Values, is_ahead: bool) -> None:
        streams = list(map(self._inward, self.peers))
        if self._model.has_failed_round and not any(stream.ending for stream in streams):
            return
        # A peer that has left cannot write another frame, so its length counts first.
        for stream in sorted(streams, key=lambda it: bool(it.ending)):
            if stream.unclaimed:
                values = replace(values, length=stream.unclaimed[0].length)
        for stream in streams:
            while stream.unclaimed and stream.unclaimed[0].length != values.length:
                if self.spoils and self._maybe(0.3):
                    break
                if not self.add(recv(self._port, stream.sender)):
                    break
            if is_ahead and not (stream.unclaimed or stream.awaited):
                self.add(writes(stream.sender, values))
        self.add(allreduce(self._port, values))
        self._deliver(
            self._random.sample(self.peers, len(streams)) if self._maybe(0.4) else self.peers,
            values,
        )

    def mismatch(self, usual: Values, *, is_own: bool) -> None:
        """Only the port changes its length, or only one peer does."""
        if self._model.has_failed_round:
            return
        odd = Values(other_length(self._random, usual.length))
        lone = self._port if is_own else self._random.choice(self.peers)
        self.add(allreduce(self._port, odd if lone == self._port else usual))
        for peer in self.peers:
            if self._inward(peer).awaited:
                self.add(writes(peer, odd if peer == lone else usual))

    def bad_call(self, peer: int, values: Values, is_ahead: bool) -> None:
        index = len(self.peers) + self._random.choice([0, 0, 1, 256, 2**16])
        self.add(bad_call(self._port, index, values if is_ahead else None))

    def _deliver(self, peers: Sequence[int], values: Values) -> None:
        """Each peer writes what the calls wait for, and other things may happen meanwhile."""
        random = self._random
        for peer in peers if self.splits and self._maybe(0.6) else ():
            if self._inward(peer).awaited and self._maybe(0.7):
                self._write_in_pieces(peer, values)
        if self.lateness and self._model.debts():
            self.add(Wait(self.lateness))
            self.lateness = 0
        if self.changes and self._model.queues[self._port] and self._maybe(0.15):
            self.change(random.choice(self.changes), self._group())
        for stream in map(self._inward, peers):
            frames, up_to = [values] * len(stream.awaited), None
            if not (frames or (stream.unfinished and stream.unfinished.reader)):
                continue
            if "writes part" in self.changes and self._maybe(0.2):
                frames.append(self._values())
                up_to = random_cut(random, frames[-1].length)
            elif "writes ahead" in self.changes and self._maybe(0.2):
                frames.append(self._values())
            self.add(writes(stream.sender, *frames, up_to=up_to))

    def call_only(self, verb: str, peer: int, values: Values) -> None:
        """A call that reads, with none of its frames."""
        self.add(recv(self._port, peer) if verb == "recv" else allreduce(self._port, values))

    def resume_reading(self) -> None:
        for peer in self.peers:
            if self._model.streams[self._port, peer].reading != "reads again":
                self.add(Read(only(peer), "reads again"))

    def _write_in_pieces(self, peer: int, values: Values) -> None:
        """All of a frame but its last piece. Sometimes a few bytes come one by one."""
        cut = random_cut(self._random, values.length)
        if self.add(writes(peer, values, up_to=cut)) and self._maybe(0.4):
            for more in range(1, 6):
                self.add(writes(peer, up_to=cut + more))

    def _pay(self) -> None:
        for step in self._model.debts():
            self.add(step)

    # Changes of a peer's state

    def _write_ahead(self, peer: int, random: Random) -> None:
        values = self._values(random)
        count = self._burst(values, random) if self.bursts else random.choice([1, 1, 2])
        self.add(writes(peer, *[values] * count))

    def _write_part(self, peer: int, random: Random) -> None:
        values = self._values(random)
        self.add(writes(peer, values, up_to=random_cut(random, values.length)))

    def _fill_a_buffer(self, peer: int, random: Random) -> None:
        """After a pause inside a frame, one write fills a reader's buffer up to inside a count."""
        if self._left <= 0:
            return
        length, cut = random.randint(2, 9), random.choice([1, 2, 3, 5, 6, 7, 9, 10])
        if self.add(writes(peer, Values(length), up_to=cut)):
            largest = random.choice([2**14, 2**16, 2**16, 2**18])
            lengths = lengths_across_buffers(4 + 4 * length - cut, largest)
            self.add(writes(peer, *map(Values, lengths)))

    def _stall(self, peer: int, random: Random) -> None:
        self._toggle_reading(peer, "stops reading", random)

    def _read_slowly(self, peer: int, random: Random) -> None:
        self._toggle_reading(peer, "reads slowly", random)

    def _toggle_reading(self, peer: int, how: Reading, random: Random) -> None:
        if self._model.streams[self._port, peer].reading != "reads again":
            self.add(Read(only(peer), "reads again"))
            return
        # Only once the kernel's buffers are full do frames stay in the port's hands.
        if self.add(Read(only(peer), how)) and self._left > BEYOND_SMALL_BUFFERS:
            is_by_round = self._round in self.calls and len(self.peers) < 4 and self._maybe(0.3)
            fill = self._round if is_by_round else self._send
            fill(peer, Values(BEYOND_SMALL_BUFFERS), is_ahead=True)

    def _leave(self, peer: int, random: Random) -> None:
        if count := random.choice([0, 1, 2, 3]):
            self.add(writes(peer, *[self._values(random)] * count))
        if random.random() < 0.5:
            self._write_part(peer, random)
        if random.random() < 0.5:
            self.add(Wait())
        self.add(End(only(peer), random.choice(get_args(Ending))))
        # Each way of finding out leaves a port in another state.
        finding_out = random.choice([self._recv, self._send, None])
        for _ in range(random.randint(1, 3) if finding_out else 0):
            assert finding_out is not None
            finding_out(peer, Values(3), is_ahead=False)

    # Choices

    @property
    def peers(self) -> range:
        return self._model.peers_of(self._port)

    def _inward(self, peer: int) -> ModelStream:
        return self._model.streams[peer, self._port]

    def _group(self) -> Sequence[int]:
        peers = self.peers
        if len(peers) > 2 and self._maybe(0.7 if len(peers) > 8 else 0.15):
            return self._random.choice([peers, peers[1:], peers[:-1], peers[:-1], peers[:0:-1]])
        return only(self._random.choice(peers))

    def _values(self, random: Random | None = None) -> Values:
        random = random or self._random
        values = Values(random.choice(self.lengths))
        if not (self._patterns and values.length):
            return values
        pattern = random.choice(["", "", "zeros", "edges"])
        return replace(values, pattern=pattern, seed=random.choice([None, None, 1]))

    def _burst(self, values: Values, random: Random | None = None) -> int:
        """One of the longest that the effort allows, as a rule."""
        most = self._left // (_ELEMENTS_IN_A_STEP + values.length)
        possible = [turns for turns in _BURSTS if turns <= most] or [1]
        return (random or self._random).choice([*possible, *possible[-2:] * 2])

    def _maybe(self, chance: float) -> bool:
        return self._random.random() < chance

    def _some(self, items: list[Item], least: int = 0) -> list[Item]:
        most = min(len(items), 3)
        return self._random.sample(
            items, self._random.choice([least, *range(1, most + 1), 2, most])
        )

    def add(self, step: Step) -> bool:
        """Whether the model took it. It names one rank, so that it is taken whole or not at all."""
        with suppress(ScenarioError):
            for move in self._model.moves_of(step):
                self._model.apply(*move)
            self._steps.append(step)
            self._left -= self._cost(step)
            return True
        return False

    def _cost(self, step: Step) -> int:
        """A frame pays in advance for the call that will read it."""
        if isinstance(step, Write) and step.frames:
            return sum(_ELEMENTS_IN_A_STEP + values.length for values in step.frames)
        if isinstance(step, Call) and step.values:
            return _ELEMENTS_IN_A_STEP + step.values.length
        return 0 if isinstance(step, Call) else _ELEMENTS_IN_A_STEP // 2
