"""An episode's schedule: plain data that follows from a seed and a number, never from timing."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import filterfalse
from random import Random

# A worker's rank, and whether the bytes go up to the coordinator.
Route = tuple[int, bool]

_PASSING = ("delay", "throttle", "chop", "chop", "chop", "stall", "partition", "late", "stop")
FATAL = ("reset", "cut", "kill")
FAULTS = (*dict.fromkeys(_PASSING), *FATAL)
PIECES = 8
# Rare, since they cost time: one just inside the shortest legal deadline, and one beyond it.
_LONG_PAUSES = (1.1, 1.1, 2.0)
_FIRST_EPISODE_WITH_THEM = 30
_LARGE = range(2**16, 2**18)
# More than the kernel's buffers hold. Every so many episodes have such a frame.
_HUGE, _HUGE_EVERY = range(5 * 2**18, 6 * 2**18), 11


@dataclass(frozen=True)
class Fault:
    """It strikes when this byte of the step's message on this route reaches the relay.

    If the offset is the message's size, it strikes once the last byte has passed.
    """

    kind: str
    route: Route
    offset: int
    seconds: float = 0.0
    # Of each piece, for a fault that paces the bytes.
    size: int = 0
    # Which end of the route is stopped, killed or late.
    hits_sender: bool = False

    @property
    def rank(self) -> int:
        return ends(self.route)[not self.hits_sender]

    def __str__(self) -> str:
        time = f"{1000 * self.seconds:g} ms"
        place = "at byte {} from rank {} to rank {}".format(self.offset, *ends(self.route))
        match self.kind:
            case "late":
                return f"rank {self.rank} calls {time} late"
            case "stop":
                return f"stop rank {self.rank} for {time} {place}"
            case "kill":
                return f"kill rank {self.rank} {place}"
            case "chop" | "throttle":
                return f"{self.kind} {place}: {PIECES} pieces of {self.size} B, {time} apart"
            case "reset" | "cut":
                return f"{self.kind} {place}"
        return f"{self.kind} for {time} {place}"


@dataclass(frozen=True)
class Step:
    """A `join`, an `allreduce`, a `send` with its `recv`, or a `mismatch`: a round that fails."""

    verb: str
    seed: int
    length: int = 0
    # Of a send. In a mismatch, this worker has `odd_length` elements.
    route: Route = (0, True)
    odd_length: int = 0
    # Zeros, subnormals and the like, instead of ordinary numbers.
    has_edge_values: bool = False
    faults: tuple[Fault, ...] = ()

    def routes(self, size: int) -> list[Route]:
        if self.verb == "send":
            return [self.route]
        ways = (True,) if self.verb == "join" else (True, False)
        return [(worker, upward) for worker in range(1, size) for upward in ways]

    def length_at(self, rank: int) -> int:
        return self.odd_length if self.verb == "mismatch" and rank == self.route[0] else self.length

    def message_bytes(self, route: Route) -> int:
        return 4 + 4 * self.length_at(ends(route)[0])

    def __str__(self) -> str:
        what = f"of length {self.length:,}" + " with edge values" * self.has_edge_values
        return {
            "join": "join",
            "allreduce": f"allreduce {what}",
            "send": "send {} from rank {} to rank {}".format(what, *ends(self.route)),
            "mismatch": f"allreduce {what}, but {self.odd_length:,} at rank {self.route[0]}",
        }[self.verb]


@dataclass(frozen=True)
class Episode:
    """The life of one world. Each rank makes its calls of these steps in order, and closes."""

    # The implementation of each rank.
    members: tuple[str, ...]
    steps: tuple[Step, ...]

    @property
    def join_order(self) -> list[int]:
        workers = range(1, len(self.members))
        return Random(self.steps[0].seed).sample(workers, len(workers))

    def without(self, is_unwanted: Callable[[Fault], bool]) -> "Episode":
        kept = (replace(it, faults=tuple(filterfalse(is_unwanted, it.faults))) for it in self.steps)
        return replace(self, steps=tuple(kept))

    def __str__(self) -> str:
        lines = [f"a world of {len(self.members)}: {', '.join(self.members)}"]
        for number, step in enumerate(self.steps):
            lines += [f"step {number}: {step}", *(f"  {fault}" for fault in step.faults)]
        return "\n".join(lines)


def ends(route: Route) -> tuple[int, int]:
    """The sender and the receiver."""
    worker, upward = route
    return (worker, 0) if upward else (0, worker)


def generate(seed: int, number: int, names: list[str]) -> Episode:
    random = Random(f"{seed}/{number}")
    size = random.choices([1, 2, 3, 4, 5, 12], [1, 10, 12, 6, 2, 1])[0]
    # Each implementation coordinates in turn.
    members = (names[number % len(names)], *random.choices(names, k=size - 1))
    is_long = random.random() < 0.03
    steps = [Step("join", random.getrandbits(32))]
    for _ in range(300 if is_long else random.randint(1, 10)):
        length = random.randrange(9) if is_long else _length(random)
        is_send = size > 1 and not is_long and random.random() < 0.4
        route = (random.randrange(1, size), random.random() < 0.5) if is_send else (0, True)
        step = Step("send" if is_send else "allreduce", 0, length, route)
        # Repeats meet stale buffers, and put frames back to back.
        for _ in range(1 if is_long else random.choice([1, 1, 1, 2, 3])):
            if not step.seed or random.random() < 0.8:
                edges = random.random() < 0.15
                step = replace(step, seed=random.getrandbits(32), has_edge_values=edges)
            steps.append(step)
    if size > 1:
        _add_trouble(random, steps, size, number)
    return Episode(members, tuple(steps))


def _length(random: Random) -> int:
    if random.random() < 0.3:
        # With its count or without, the frame ends near a power of two.
        return (1 << random.randint(2, 16)) + random.randint(-2, 1)
    return random.randrange(2 ** random.randint(1, 10))


def _add_trouble(random: Random, steps: list[Step], size: int, number: int) -> None:
    def add(index: int, kind: str, seconds: float = 0) -> None:
        step = steps[index]
        fault = _fault(random, kind, step, random.choice(step.routes(size)), seconds)
        steps[index] = replace(step, faults=(*step.faults, fault))

    chance, route = random.random(), (random.randrange(1, size), random.random() < 0.6)
    is_huge = number % _HUGE_EVERY == 2
    if is_huge or (size <= 5 and random.random() < 0.25):
        # A large last step is still on its way when its sender closes, or when a fault strikes.
        last = Step(
            "allreduce", random.getrandbits(32), random.choice(_HUGE if is_huge else _LARGE)
        )
        is_send = chance > 0.55 or (is_huge and size > 2)
        steps.append(replace(last, verb="send", route=route) if is_send else last)
    if chance < 0.15:
        length = _length(random)
        odd = random.choice([it for it in (0, 1, length // 2, length + 1) if it != length])
        steps.append(Step("mismatch", random.getrandbits(32), length, route, odd))
    elif chance < 0.6:
        # Mostly at the end, since the steps after it are never reached.
        index = len(steps) - 1 if random.random() < 0.7 else random.randrange(len(steps))
        add(index, random.choice(FATAL))
    for _ in range(random.randint(0, 6)):
        index = random.randrange(len(steps))
        kind = random.choice(_PASSING)
        add(index, "stall" if (index, kind) == (0, "late") else kind)
    for index, step in enumerate(steps):
        # Only a reader that waits makes a writer's buffer fill.
        if step.length >= _LARGE.start:
            add(index, "stall", 0.03)
    if random.random() < 0.02 and number >= _FIRST_EPISODE_WITH_THEM:
        kind = random.choice(["stall", "partition", "stop"])
        add(random.randrange(len(steps)), kind, random.choice(_LONG_PAUSES))


def _fault(random: Random, kind: str, step: Step, route: Route, seconds: float) -> Fault:
    total = step.message_bytes(route)
    # Before the message, in its count, in its first values, at its last byte, or anywhere.
    offsets = [0, random.randrange(4), random.randrange(12), total - 1, random.randrange(total)]
    offset = random.choice(offsets) % total
    if kind in FATAL and (route[1] or step.length >= _LARGE.start) and random.random() < 0.5:
        # The reader has all or most of the values, and may have stored some.
        offset = total if route[1] else total - 1
    elif seconds:
        offset = min(offset, total // 16)
    fault = Fault(kind, route, offset, hits_sender=random.random() < 0.4)
    if kind == "chop":
        return replace(fault, seconds=0.001, size=random.choice([1, 1, 2, 3, 5, 7]))
    if kind == "throttle":
        return replace(fault, seconds=0.002, size=min(total // PIECES + 1, 2**14))
    if kind == "delay":
        return replace(fault, seconds=random.randint(1, 3) / 1000)
    return (
        fault if kind in FATAL else replace(fault, seconds=seconds or random.randint(5, 25) / 1000)
    )
