"""Builds a scripted scenario step by step, from changes of a peer's state and calls.

Each step is tried on the model, and dropped if the model refuses it. A bug in a port shows only if
a call meets the state that triggers the bug, and a later check sees the harm. So calls mostly
follow a change of state, and most worlds end by reading every frame that is left.

The *effort* is a budget, in steps, for the time that the scenario takes to play. A *burst* is one
kind of call or frame many times in a row. With `is_ahead`, the peers write their frames before the
call that reads them.

A seed must always give the same scenario, so keep the order of the random draws.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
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
    call_of,
    close,
    only,
    recv,
    send,
    writes,
)
from conformance.scenario.streams import ModelStream

Item = TypeVar("Item")

# Playing a step takes about as long as moving this many elements.
_ELEMENTS_IN_A_STEP = 4_000
# Each burst is just longer than a likely size of a table, a batch or a pool.
_BURSTS = (2, 3, 5, 9, 17, 33, 65, 130, 260, 520, 1_030, 2_100, 4_200)


class Author:
    """Writes one scenario with a random subset of the calls, the changes and the features.

    A generator may override that choice by setting the public attributes.
    """

    def __init__(self, random: Random, effort: int) -> None:
        self._random, self._model, self._steps = random, Model(), list[Step]()
        # The budget that is left is counted in elements.
        self._budget = effort * _ELEMENTS_IN_A_STEP
        self._port, self.lengths = 0, [0]
        self.verbs = self._some(["send", "recv", "allreduce"], least=1)
        if self._maybe(0.2):
            self.verbs.append("bad index")
        self.changes = self._some(list(CHANGES))
        # The next time that a call waits for a frame, the scenario pauses for this long.
        self.next_pause = 0.0
        self.splits_frames = self._maybe(0.5)
        self.makes_bursts = self._maybe(0.5)
        self.makes_mismatches = self._maybe(0.3)
        self._uses_patterns = self._maybe(0.25)

    def finish(self) -> Scenario:
        """End the last world, and return the scenario."""
        self.end()
        return compact(tuple(self._steps))

    # Worlds

    def begin(self, role: str, size: int, *, has_bad_rank: bool = False) -> None:
        """Begin a world, pick its usual lengths, and sometimes let workers join in unusual ways."""
        random, steps_left = self._random, max(self._budget // _ELEMENTS_IN_A_STEP, 0)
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
            up_to = random.choice([None, 0, 1, 2, 3]) if self.splits_frames else None
            if self.add(Join(only(worker), announces, up_to)) and self._maybe(0.3):
                self.add(writes(worker, self._values()))

    def act(self) -> None:
        """Change the state of some peers, and then make calls on those peers or on the others."""
        if self._budget <= 0:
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
        """Change each peer's state with the same random choices, so that the effects add up."""
        seed = self._random.getrandbits(32)
        for peer in group:
            _CHANGERS[change](self, peer, Random(seed))

    def check_everything(self) -> None:
        """Read every frame that is left, open streams first. Then make a `send` and a round."""
        self._add_missing_writes()
        streams = sorted(map(self._inward, self.peers), key=lambda stream: bool(stream.ending))
        for stream in streams:
            while stream.unclaimed and self.add(recv(self._port, stream.sender)):
                self._add_missing_writes()
        self.call("send", streams[0].sender, Values(3))
        self._round(Values(3), is_ahead=True)

    def end(self) -> None:
        self._add_missing_writes()
        if self._maybe(0.75):
            self.add(close(self._port))
        self._model.apply_all(self._model.ending_moves())

    # Calls

    def call(self, verb: str, peer: int, values: Values, *, is_ahead: bool = False) -> None:
        """Add a call and the frames that it reads. A round or a bad call ignores `peer`."""
        match verb:
            case "send":
                self.add(send(self._port, peer, values))
            case "recv":
                self._recv(peer, values, is_ahead)
            case "allreduce":
                self._round(values, is_ahead)
            case "bad send" | "bad recv":
                self.bad_call(values, is_send=verb == "bad send")
            case _:
                raise ValueError(verb)

    def _make_calls(self, group: Sequence[int]) -> None:
        """Make one kind of call once or in a burst, perhaps followed by one of another length."""
        verb, values = self._random.choice(self.verbs), self._values()
        turns = self._burst(values) if self.makes_bursts and self._maybe(0.6) else 1
        is_uniform, is_ahead = self._maybe(0.7), turns > 40 or self._maybe(0.4)
        is_burst = turns > 1
        if verb == "bad index":
            verb = "bad send" if is_ahead else "bad recv"
            if self._maybe(0.8):
                turns = min(turns, 3)
        for _ in range(turns):
            for peer in group[:1] if verb == "allreduce" else group:
                self.call(verb, peer, values if is_uniform else self._values(), is_ahead=is_ahead)
            if self._budget <= 0 or self._inward(group[0]).failed_call:
                break
        if verb == "allreduce" and self.makes_mismatches and self._maybe(0.6):
            self.mismatch(values, is_own=self._maybe(0.4))
        elif is_burst and self._maybe(0.4):
            other = Values(other_length(self._random, values.length))
            self.call(verb, group[0], other, is_ahead=is_ahead)

    def _recv(self, peer: int, values: Values, is_ahead: bool) -> None:
        if is_ahead and not self._inward(peer).unclaimed:
            self.add(writes(peer, values))
        if self.add(recv(self._port, peer)):
            self._deliver([peer], values)

    def _round(self, values: Values, is_ahead: bool) -> None:
        streams = list(map(self._inward, self.peers))
        if self._model.has_failed_round and not any(stream.ending for stream in streams):
            return
        # The round takes the length of a frame that is waiting. A peer that has left cannot write
        # another frame, so its length wins.
        for stream in sorted(streams, key=lambda stream: bool(stream.ending)):
            if stream.unclaimed:
                values = replace(values, length=stream.unclaimed[0].length)
        for stream in streams:
            while stream.unclaimed and stream.unclaimed[0].length != values.length:
                if self.makes_mismatches and self._maybe(0.3):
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
        """Add a round in which only the port, or else only one peer, has another length."""
        if self._model.has_failed_round:
            return
        odd = Values(other_length(self._random, usual.length))
        lone = self._port if is_own else self._random.choice(self.peers)
        self.add(allreduce(self._port, odd if lone == self._port else usual))
        for peer in self.peers:
            if self._inward(peer).awaited:
                self.add(writes(peer, odd if peer == lone else usual))

    def bad_call(self, values: Values, *, is_send: bool) -> None:
        index = len(self.peers) + self._random.choice([0, 0, 1, 256, 2**16])
        self.add(bad_call(self._port, index, values if is_send else None))

    def _deliver(self, peers: Sequence[int], values: Values) -> None:
        """Let the peers write the frames that calls wait for, perhaps among other steps."""
        random = self._random
        if self.splits_frames and self._maybe(0.6):
            for peer in peers:
                if self._inward(peer).awaited and self._maybe(0.7):
                    self._write_in_pieces(peer, values)
        if self.next_pause and self._model.missing_writes():
            self.add(Wait(self.next_pause))
            self.next_pause = 0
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
        """Add a `recv` or a round, without the frames that it reads."""
        self.add(call_of(verb, self._port, peer, values))

    def resume_reading(self) -> None:
        for peer in self.peers:
            if self._model.streams[self._port, peer].reading != "reads again":
                self.add(Read(only(peer), "reads again"))

    def _write_in_pieces(self, peer: int, values: Values) -> None:
        """Write the start of a frame, and sometimes a few more bytes one by one."""
        cut = random_cut(self._random, values.length)
        if self.add(writes(peer, values, up_to=cut)) and self._maybe(0.4):
            for more in range(1, 6):
                self.add(writes(peer, up_to=cut + more))

    def _add_missing_writes(self) -> None:
        for step in self._model.missing_writes():
            self.add(step)

    # Changes of a peer's state

    def _write_ahead(self, peer: int, random: Random) -> None:
        values = self._values(random)
        count = self._burst(values, random) if self.makes_bursts else random.choice([1, 1, 2])
        self.add(writes(peer, *[values] * count))

    def _write_part(self, peer: int, random: Random) -> None:
        values = self._values(random)
        self.add(writes(peer, values, up_to=random_cut(random, values.length)))

    def _fill_a_buffer(self, peer: int, random: Random) -> None:
        """Begin a frame. Then write frames that put a count across the end of each buffer size."""
        if self._budget <= 0:
            return
        length, cut = random.randint(2, 9), random.choice([1, 2, 3, 5, 6, 7, 9, 10])
        if self.add(writes(peer, Values(length), up_to=cut)):
            largest = random.choice([2**14, 2**16, 2**16, 2**18])
            lengths = lengths_across_buffers(4 + 4 * length - cut, largest)
            self.add(writes(peer, *map(Values, lengths)))

    def _toggle_reading(self, peer: int, random: Random, how: Reading) -> None:
        if self._model.streams[self._port, peer].reading != "reads again":
            self.add(Read(only(peer), "reads again"))
            return
        # Fill the kernel's buffers, since only then does a port have to hold frames itself.
        if self.add(Read(only(peer), how)) and self._budget > BEYOND_SMALL_BUFFERS:
            is_by_round = "allreduce" in self.verbs and len(self.peers) < 4 and self._maybe(0.3)
            verb = "allreduce" if is_by_round else "send"
            self.call(verb, peer, Values(BEYOND_SMALL_BUFFERS), is_ahead=True)

    def _leave(self, peer: int, random: Random) -> None:
        if count := random.choice([0, 1, 2, 3]):
            self.add(writes(peer, *[self._values(random)] * count))
        if random.random() < 0.5:
            self._write_part(peer, random)
        if random.random() < 0.5:
            self.add(Wait())
        self.add(End(only(peer), random.choice(get_args(Ending))))
        # The port learns of the end by a `recv`, by a `send` or not yet. Each leaves another state.
        if verb := random.choice(["recv", "send", None]):
            for _ in range(random.randint(1, 3)):
                self.call(verb, peer, Values(3))

    # Helpers: the peers, random choices, and adding a step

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
        if not (self._uses_patterns and values.length):
            return values
        pattern = random.choice(["", "", "zeros", "edges"])
        return replace(values, pattern=pattern, seed=random.choice([None, None, 1]))

    def _burst(self, values: Values, random: Random | None = None) -> int:
        """Return a length of a burst that the budget allows, favouring the two longest."""
        most = self._budget // (_ELEMENTS_IN_A_STEP + values.length)
        possible = [turns for turns in _BURSTS if turns <= most] or [1]
        return (random or self._random).choice([*possible, *possible[-2:] * 2])

    def _maybe(self, chance: float) -> bool:
        return self._random.random() < chance

    def _some(self, items: list[Item], least: int = 0) -> list[Item]:
        """Return a random sample of at most three of the items."""
        most = min(len(items), 3)
        return self._random.sample(
            items, self._random.choice([least, *range(1, most + 1), 2, most])
        )

    def add(self, step: Step) -> bool:
        """Add the step if the model accepts it, and return whether the model did.

        The step must name only one rank, or the model could accept a part of it.
        """
        with suppress(ScenarioError):
            self._model.apply_all(self._model.moves_of(step))
            self._steps.append(step)
            self._budget -= self._cost(step)
            return True
        return False

    def _cost(self, step: Step) -> int:
        """Return the step's cost in elements. A frame pays for the `recv` that will read it."""
        if isinstance(step, Write) and step.frames:
            return sum(_ELEMENTS_IN_A_STEP + values.length for values in step.frames)
        if isinstance(step, Call) and step.values:
            return _ELEMENTS_IN_A_STEP + step.values.length
        return 0 if isinstance(step, Call) else _ELEMENTS_IN_A_STEP // 2


_CHANGERS: dict[str, Callable[[Author, int, Random], None]] = {
    "writes ahead": Author._write_ahead,
    "writes part": Author._write_part,
    "fills a buffer": Author._fill_a_buffer,
    "stalls": partial(Author._toggle_reading, how="stops reading"),
    "reads slowly": partial(Author._toggle_reading, how="reads slowly"),
    "leaves": Author._leave,
}
# These are the ways in which a peer's state can change.
CHANGES = tuple(_CHANGERS)
