"""Prints a scenario as text. Parsing that text gives the scenario back."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import TypeVar

from conformance.scenario.steps import (
    Call,
    End,
    Fault,
    Join,
    NewWorld,
    Read,
    Repeat,
    Scenario,
    Sleep,
    Step,
    Stop,
    Values,
    Wait,
    Write,
)
from conformance.spec.arrays import MAGNITUDE, floats, patterns

Item = TypeVar("Item")

# Only numbers below 2^23, which has these bits, are printed as decimals.
_DECIMAL_LIMIT = 0x4B000000


def text_of(scenario: Scenario) -> str:
    return "".join(f"{line}\n" for line in _lines(scenario))


def _lines(scenario: Scenario) -> Iterator[str]:
    for step in scenario:
        yield line_of(step)
        if isinstance(step, Repeat):
            yield from (f"  {line}" for line in _lines(step.steps))
            yield "end"


def line_of(step: Step) -> str:
    return " ".join(filter(None, _words(step)))


def _words(step: Step) -> list[str]:
    match step:
        case NewWorld():
            return [_world(step)]
        case Repeat():
            return ["repeat", str(step.times)]
        case Wait():
            return ["wait", _seconds(step.seconds) if step.seconds else ""]
        case Fault():
            place = f"{step.offset} of the rank" if step.is_in_rank else step.offset
            return [
                f"{step.sender} to {step.receiver} at byte {place}:",
                step.kind,
                _fault_arguments(step),
            ]
        case Call():
            values = _values(step.values) if step.values else ""
            return [_ranks(step.ranks), step.verb, values, _peer(step)]
        case Sleep():
            return [_ranks(step.ranks), "sleeps", _seconds(step.seconds)]
        case Stop():
            return [_ranks(step.ranks), "is stopped and continued"]
        case Join():
            announces = "" if step.announces is None else f"as rank {step.announces}"
            return [_ranks(step.ranks), "joins", announces, _up_to(step.up_to)]
        case Write():
            written = [_frames(step.frames), _up_to(step.up_to)]
            return [_ranks(step.ranks), "writes", *(written if any(written) else ["the rest"])]
        case Read() | End():
            return [_ranks(step.ranks), step.how]
    raise TypeError(step)


def _world(step: NewWorld) -> str:
    port = "port is every rank" if step.port is None else f"port is rank {step.port}"
    parts = [f"world {step.size}", port]
    if step.has_small_buffers:
        parts.append("small buffers")
    if step.deadline:
        parts.append(f"deadline {step.deadline} s")
    return ", ".join(parts)


def _fault_arguments(fault: Fault) -> str:
    match fault.kind:
        case "chop" | "throttle" | "kill":
            return str(fault.number)
        case "stop":
            return f"{fault.number} for {_seconds(fault.seconds)}"
        case "reset" | "cut":
            return ""
    return _seconds(fault.seconds)


def _peer(call: Call) -> str:
    direction = "to" if call.verb == "send" else "from"
    if call.bad_index is not None:
        return f"{direction} index {call.bad_index}"
    return f"{direction} {_ranks(call.peers)}" if call.peers else ""


def _ranks(ranks: range) -> str:
    return str(ranks[0]) if len(ranks) == 1 else f"{ranks[0]}..{ranks[-1]}"


def _seconds(seconds: float) -> str:
    return f"{seconds:.3f}".rstrip("0").rstrip(".") + " s"


def _up_to(offset: int | None) -> str:
    return "" if offset is None else f"up to byte {offset}"


def _frames(frames: tuple[Values, ...]) -> str:
    return " + ".join(_runs(frames, lambda values: f"frame {_values(values)}"))


def _runs(items: Iterable[Item], show: Callable[[Item], str]) -> Iterator[str]:
    """Yield the text of each run of equal items, such as `3 x frame 5`."""
    for item, run in groupby(items):
        times = len(list(run))
        yield show(item) if times == 1 else f"{times} x {show(item)}"


def _values(values: Values) -> str:
    if values.literal:
        return f"[{' '.join(_runs(values.literal, _element))}]"
    seed = "" if values.seed is None else f"seed {values.seed}"
    return " ".join(filter(None, [str(values.length), values.pattern, seed]))


def _element(word: int) -> str:
    """Return the element as a decimal number if that is exact and short, and otherwise as bits."""
    if word & MAGNITUDE < _DECIMAL_LIMIT:
        number = float(floats(patterns([word]))[0])
        if (4 * number).is_integer():
            return repr(number).removesuffix(".0")
    return f"0x{word:08x}"
