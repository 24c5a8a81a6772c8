"""The steps of a scenario, as plain data. docs/scenarios.md says what each means."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

Verb = Literal["send", "recv", "allreduce", "aggregate", "close"]
Reading = Literal["reads again", "reads slowly", "stops reading"]
Ending = Literal["half-closes", "closes", "resets"]
FaultKind = Literal[
    "delay", "throttle", "chop", "stall", "partition", "stop", "reset", "cut", "kill"
]

PATTERNS = ("exact", "zeros", "edges")
# After one of these, a connection is gone.
FATAL_FAULTS = ("reset", "cut", "kill")


@dataclass(frozen=True)
class Values:
    length: int
    # One of PATTERNS, or empty for ordinary numbers.
    pattern: str = ""
    # Without a seed, no two arrays of a scenario are the same.
    seed: int | None = None
    # The bits of each element, if they are written out.
    literal: tuple[int, ...] = ()


@dataclass(frozen=True)
class Step:
    # In the file that it came from.
    line: int = field(default=0, compare=False, kw_only=True)


Scenario = tuple[Step, ...]


@dataclass(frozen=True)
class NewWorld(Step):
    size: int
    # The port's rank among scripted peers. With None, the port plays every rank.
    port: int | None
    has_small_buffers: bool = False
    # In seconds, if the port is given one.
    deadline: int = 0


@dataclass(frozen=True)
class Repeat(Step):
    times: int
    steps: Scenario


@dataclass(frozen=True)
class Wait(Step):
    """Until the port is idle, and then for this long."""

    seconds: float = 0.0


@dataclass(frozen=True)
class Fault(Step):
    """It strikes at this byte of the next frame between two real ranks."""

    sender: int
    receiver: int
    offset: int
    kind: FaultKind
    seconds: float = 0.0
    # The size of the pieces for `chop` and `throttle`, and the rank for `stop` and `kill`.
    number: int = 0
    # True if it strikes in the worker's announcement instead.
    is_in_rank: bool = False


@dataclass(frozen=True)
class RankStep(Step):
    """Each of these ranks takes the step, one after the other."""

    ranks: range


@dataclass(frozen=True)
class Call(RankStep):
    verb: Verb
    values: Values | None = None
    # One call is made for each of these ranks.
    peers: range | None = None
    # In place of `peers`: a peer index that is out of range.
    bad_index: int | None = None


@dataclass(frozen=True)
class Sleep(RankStep):
    """A real rank makes its next call this much later."""

    seconds: float


@dataclass(frozen=True)
class Stop(RankStep):
    """A real rank is stopped and continued."""


@dataclass(frozen=True)
class Join(RankStep):
    # A rank that is out of range, if the worker announces one.
    announces: int | None = None
    # How many of the four bytes it writes, if not all.
    up_to: int | None = None


@dataclass(frozen=True)
class Write(RankStep):
    """One write of a scripted peer: the rest of its unfinished message, and then these frames."""

    frames: tuple[Values, ...] = ()
    # The write ends before this byte of the last message.
    up_to: int | None = None


@dataclass(frozen=True)
class Read(RankStep):
    how: Reading


@dataclass(frozen=True)
class End(RankStep):
    how: Ending


def only(rank: int) -> range:
    return range(rank, rank + 1)


def send(rank: int, peer: int, values: Values) -> Call:
    return Call(only(rank), "send", values, only(peer))


def recv(rank: int, peer: int) -> Call:
    return Call(only(rank), "recv", None, only(peer))


def allreduce(rank: int, values: Values) -> Call:
    return Call(only(rank), "allreduce", values)


def bad_call(rank: int, index: int, values: Values | None) -> Call:
    """A `send` of these values, or else a `recv`."""
    return Call(only(rank), "send" if values else "recv", values, bad_index=index)


def close(rank: int) -> Call:
    return Call(only(rank), "close")


def writes(peer: int, *frames: Values, up_to: int | None = None) -> Write:
    return Write(only(peer), frames, up_to)


def frame_bytes(length: int) -> int:
    return 4 + 4 * length


def count_steps(scenario: Scenario) -> int:
    """With every repeat and range written out, and each frame and worker's join counted."""
    return sum(map(_count, scenario))


def _count(step: Step) -> int:
    match step:
        case Repeat():
            return step.times * count_steps(step.steps)
        case NewWorld():
            return step.size
        case Call(peers=range() as peers):
            return len(step.ranks) * len(peers)
        case Write():
            return len(step.ranks) * max(len(step.frames), 1)
        case RankStep():
            return len(step.ranks)
    return 1


def leaves(scenario: Scenario) -> Iterator[Step]:
    """Each step that is no repeat, once."""
    for step in scenario:
        if isinstance(step, Repeat):
            yield from leaves(step.steps)
        else:
            yield step
