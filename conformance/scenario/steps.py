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
# These faults end a connection.
FATAL_FAULTS: tuple[FaultKind, ...] = ("reset", "cut", "kill")


@dataclass(frozen=True)
class Values:
    """Describes an array of a scenario. `streams.Array` computes its bits."""

    length: int
    # The pattern is one of PATTERNS, or empty for ordinary numbers.
    pattern: str = ""
    # Without a seed, each use of these values gets other random numbers.
    seed: int | None = None
    # These are the bits of each element, if the scenario writes them out.
    literal: tuple[int, ...] = ()


@dataclass(frozen=True)
class Step:
    # This is the step's line in its file, or 0 if the step was not parsed.
    line: int = field(default=0, compare=False, kw_only=True)


Scenario = tuple[Step, ...]


@dataclass(frozen=True)
class NewWorld(Step):
    size: int
    # This is the port's rank among scripted peers. With None, the port plays every rank.
    port: int | None
    has_small_buffers: bool = False
    # The deadline is in seconds. With 0, the port is given none.
    deadline: int = 0


@dataclass(frozen=True)
class Repeat(Step):
    times: int
    steps: Scenario


@dataclass(frozen=True)
class Wait(Step):
    """Waits until the port is idle, and then for `seconds`."""

    seconds: float = 0.0


@dataclass(frozen=True)
class Fault(Step):
    """A fault that strikes at byte `offset` of the next frame from one real rank to another."""

    sender: int
    receiver: int
    offset: int
    kind: FaultKind
    seconds: float = 0.0
    # This is the size of a piece for `chop` and `throttle`, and the rank for `stop` and `kill`.
    number: int = 0
    # True if the fault strikes in the worker's announcement instead of in a frame.
    is_in_rank: bool = False


@dataclass(frozen=True)
class RankStep(Step):
    """A step that each of `ranks` takes, one after the other."""

    ranks: range


@dataclass(frozen=True)
class Call(RankStep):
    verb: Verb
    values: Values | None = None
    # A `send` or `recv` is made once for each of these ranks.
    peers: range | None = None
    # A peer index that is out of range may stand in place of `peers`.
    bad_index: int | None = None


@dataclass(frozen=True)
class Sleep(RankStep):
    """A real rank makes its next call `seconds` later."""

    seconds: float


@dataclass(frozen=True)
class Stop(RankStep):
    """A real rank gets SIGSTOP and then SIGCONT."""


@dataclass(frozen=True)
class Join(RankStep):
    # If this is set, the worker announces this invalid rank instead of its own.
    announces: int | None = None
    # If this is set, the worker writes only this many of the rank's four bytes.
    up_to: int | None = None


@dataclass(frozen=True)
class Write(RankStep):
    """One write of a scripted peer: the rest of its unfinished message, and then `frames`."""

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


def call_of(verb: str, rank: int, peer: int, values: Values) -> Call:
    """Return a `send`, `recv` or `allreduce`, ignoring the argument that the verb does not take."""
    if verb == "send":
        return send(rank, peer, values)
    return recv(rank, peer) if verb == "recv" else allreduce(rank, values)


def bad_call(rank: int, index: int, values: Values | None) -> Call:
    """Return a call with a bad peer index: a `send` if there are values, and otherwise a `recv`."""
    return Call(only(rank), "send" if values else "recv", values, bad_index=index)


def close(rank: int) -> Call:
    return Call(only(rank), "close")


def writes(peer: int, *frames: Values, up_to: int | None = None) -> Write:
    return Write(only(peer), frames, up_to)


def frame_bytes(length: int) -> int:
    return 4 + 4 * length


def count_steps(scenario: Scenario) -> int:
    """Count the steps with repeats and ranges written out. Each frame and each join counts too."""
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


def all_steps(scenario: Scenario) -> Iterator[Step]:
    """Yield every step. The steps inside a repeat follow the repeat, and come only once."""
    for step in scenario:
        yield step
        if isinstance(step, Repeat):
            yield from all_steps(step.steps)


def leaves(scenario: Scenario) -> Iterator[Step]:
    """Return `all_steps` without the repeats themselves."""
    return (step for step in all_steps(scenario) if not isinstance(step, Repeat))
