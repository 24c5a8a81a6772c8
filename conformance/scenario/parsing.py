"""Parses a scenario's text. The model checks whether the steps make sense together."""

import math
import re
import struct
from collections.abc import Callable
from typing import Any

from conformance.model.errors import did_you_mean
from conformance.scenario.steps import (
    PATTERNS,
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
    count_steps,
)
from conformance.spec.arrays import INFINITY, MAGNITUDE, QUIET
from conformance.spec.rules import MAX_ELEMENTS, MAX_WORLD_SIZE

VERSION = 1
MOST_STEPS = 300_000
MOST_FRAMES_IN_A_WRITE = 10_000
DEEPEST_REPEAT = 4
LONGEST_WAIT = 120
# A shorter deadline could expire during a scenario, which the model cannot predict.
_LEAST_DEADLINE = 10


class ScenarioError(Exception):
    def __init__(self, cause: str, hint: str = "", line: int = 0) -> None:
        super().__init__(cause)
        self.cause, self.hint, self.line = cause, hint, line


_NUMBER = r"[0-9]{1,10}"
_RANKS = rf"{_NUMBER}(?:\.\.{_NUMBER})?"
_SECONDS = rf"(?P<seconds>{_NUMBER}(?:\.[0-9]{{1,9}})?) ?s"
_VALUES = rf"\[[^\]]*\]|{_NUMBER}(?: (?:{'|'.join(PATTERNS)}))?(?: seed {_NUMBER})?"
_WHO = rf"(?P<ranks>{_RANKS})"
_PEER = rf"(?:(?P<peers>{_RANKS})|index (?P<bad_index>{_NUMBER}))"
_UP_TO = rf"up to byte (?P<up_to>{_NUMBER})"
_ROUTE = (
    rf"(?P<sender>{_NUMBER}) to (?P<receiver>{_NUMBER}) at byte (?P<offset>{_NUMBER})"
    r"(?P<is_in_rank> of the rank)? ?: ?"
)
# This repeats the frame or the element that follows, as in `1024 x -0`.
_TIMES = rf"{_NUMBER} x "
_FRAME = re.compile(rf"({_TIMES})?frame ({_VALUES})")

# Each named group of a pattern is a field of its step. `_FIELDS` converts those that are not plain
# integers.
_FORMS: list[tuple[Callable[..., Step], str]] = [
    (
        NewWorld,
        rf"world (?P<size>{_NUMBER}), ?port is (?:rank (?P<port>{_NUMBER})|every rank)"
        rf"(?P<has_small_buffers>, ?small buffers)?(?:, ?deadline (?P<deadline>{_NUMBER}) ?s)?",
    ),
    (Wait, rf"wait(?: {_SECONDS})?"),
    (Call, rf"{_WHO} (?P<verb>send) (?P<values>{_VALUES}) to {_PEER}"),
    (Call, rf"{_WHO} (?P<verb>recv) from {_PEER}"),
    (Call, rf"{_WHO} (?P<verb>allreduce|aggregate) (?P<values>{_VALUES})"),
    (Call, rf"{_WHO} (?P<verb>close)"),
    (Sleep, rf"{_WHO} sleeps {_SECONDS}"),
    (Stop, rf"{_WHO} is stopped and continued"),
    (Join, rf"{_WHO} joins(?: as rank (?P<announces>{_NUMBER}))?(?: {_UP_TO})?"),
    (Write, rf"{_WHO} writes (?:the rest|{_UP_TO})"),
    (Write, rf"{_WHO} writes (?P<frames>(?:{_TIMES})?frame .*?)(?: {_UP_TO})?"),
    (Read, rf"{_WHO} (?P<how>reads again|reads slowly|stops reading)"),
    (End, rf"{_WHO} (?P<how>half-closes|closes|resets)"),
    (Fault, rf"{_ROUTE}(?P<kind>delay|stall|partition) {_SECONDS}"),
    (Fault, rf"{_ROUTE}(?P<kind>chop|throttle|kill) (?P<number>{_NUMBER})"),
    (Fault, rf"{_ROUTE}(?P<kind>stop) (?P<number>{_NUMBER}) for {_SECONDS}"),
    (Fault, rf"{_ROUTE}(?P<kind>reset|cut)"),
]
# An error shows the example for the line's keyword.
_EXAMPLES = {
    "version": f"version {VERSION}",
    "world": "world 3, port is rank 0",
    "repeat": "repeat 100",
    "end": "end",
    "wait": "wait 0.5 s",
    "send": "0 send 67 to 1",
    "recv": "0 recv from 1",
    "allreduce": "0 allreduce 67",
    "aggregate": "0 aggregate 67",
    "close": "0 close",
    "sleeps": "1 sleeps 0.02 s",
    "is": "0 is stopped and continued",
    "joins": "2 joins up to byte 1",
    "writes": "1 writes frame 3 + frame 67 up to byte 2",
    "reads": "1 reads again",
    "stops": "1 stops reading",
    "half-closes": "1 half-closes",
    "closes": "1 closes",
    "resets": "1 resets",
    "to": "1 to 0 at byte 6: stall 0.02 s",
}


def parse(text: str) -> Scenario:
    # The first block has the scenario's steps so far, and each open repeat has a further block.
    blocks: list[list[Step]] = [[]]
    repeats: list[Repeat] = []
    step_count, run_elements, world_size = 0, 0, 1
    for number, raw in enumerate(text.split("\n"), 1):
        # Concatenated files may have a byte-order mark in the middle.
        line = " ".join(raw.partition("#")[0].replace("\ufeff", "").lower().split())
        try:
            if line == "end":
                _require(repeats, "this `end` has no `repeat`")
                opening, steps = repeats.pop(), tuple(blocks.pop())
                _require(steps, "this repeat has no steps")
                blocks[-1].append(Repeat(opening.times, steps, line=opening.line))
            elif found := re.fullmatch(rf"repeat ({_NUMBER})", line):
                _require(int(found[1]), "a repeat needs at least one turn")
                _require(len(repeats) < DEEPEST_REPEAT, f"repeats nest only {DEEPEST_REPEAT} deep")
                repeats.append(Repeat(int(found[1]), (), line=number))
                blocks.append([])
            elif found := re.fullmatch(rf"version ({_NUMBER})", line):
                cause = f"this is version {found[1]}, and this release reads version {VERSION}"
                _require(int(found[1]) == VERSION, cause)
            elif line:
                # Expanding a huge run could exhaust the memory, so runs are counted first.
                run_elements += _elements_in_runs(line)
                cause = f"the runs such as `1024 x` add up to over {MAX_ELEMENTS:,} elements"
                _require(run_elements <= MAX_ELEMENTS, cause)
                step = _step(line, number)
                blocks[-1].append(step)
                if isinstance(step, NewWorld) and not step.port:
                    world_size = step.size
                turns = math.prod(repeat.times for repeat in repeats)
                step_count += turns * _cost_in_steps(step, world_size)
                cause = f"written out, the scenario has more than {MOST_STEPS:,} steps"
                _require(step_count <= MOST_STEPS, cause)
        except ScenarioError as error:
            raise ScenarioError(error.cause, error.hint, number) from None
    if repeats:
        raise ScenarioError("this `repeat` has no `end`", line=repeats[-1].line)
    if not blocks[0]:
        raise ScenarioError("the file has no steps", f"start with `{_EXAMPLES['world']}`", 1)
    return tuple(blocks[0])


def _elements_in_runs(line: str) -> int:
    return sum(map(_times, re.findall(rf"{_TIMES}(?!frame)", line)))


def _times(prefix: str | None) -> int:
    return int(prefix.removesuffix(" x ")) if prefix else 1


def _cost_in_steps(step: Step, world_size: int) -> int:
    """Count a step towards MOST_STEPS. A coordinator's round counts once for each worker."""
    if isinstance(step, Call) and step.verb in ("allreduce", "aggregate") and 0 in step.ranks:
        return count_steps((step,)) + max(world_size - 2, 0)
    return count_steps((step,))


def _require(condition: object, cause: str) -> None:
    if not condition:
        raise ScenarioError(cause)


def _step(line: str, number: int) -> Step:
    for kind, form in _FORMS:
        if found := re.fullmatch(form, line):
            given = {name: text for name, text in found.groupdict().items() if text is not None}
            fields = {name: _FIELDS.get(name, int)(text) for name, text in given.items()}
            if kind is NewWorld:
                fields.setdefault("port", None)
            return kind(**fields, line=number)
    raise _not_understood(line)


def _not_understood(line: str) -> ScenarioError:
    first, *others = line.split(" ")
    word = others[0] if others and re.fullmatch(_RANKS, first) else first
    if word in _EXAMPLES:
        hint = f"it looks like this: {_EXAMPLES[word]}"
        return ScenarioError(f"cannot read this `{word}` step: {line:.60}", hint)
    hint = did_you_mean(word[:40], _EXAMPLES, f"a step looks like this: {_EXAMPLES['send']}")
    return ScenarioError(f"no step is called `{word:.40}`", hint)


def _ranks(text: str) -> range:
    first, _, last = text.partition("..")
    start, end = int(first), int(last or first)
    _require(max(start, end) < MAX_WORLD_SIZE, f"ranks go up to {MAX_WORLD_SIZE - 1}")
    return range(start, end + 1) if start <= end else range(start, end - 1, -1)


def _size(text: str) -> int:
    _require(0 < int(text) <= MAX_WORLD_SIZE, f"a world has from 1 to {MAX_WORLD_SIZE} ranks")
    return int(text)


def _seconds(text: str) -> float:
    _require(float(text) <= LONGEST_WAIT, f"a pause lasts at most {LONGEST_WAIT} s")
    _require(float(text) == round(float(text), 3), "a time is a whole number of milliseconds")
    return float(text)


def _deadline(text: str) -> int:
    cause = f"a deadline is from {_LEAST_DEADLINE} s to a day"
    _require(_LEAST_DEADLINE <= int(text) <= 86_400, cause)
    return int(text)


def _index(text: str) -> int:
    _require(int(text) < 2**31, "a peer index is below 2^31")
    return int(text)


def _frames(text: str) -> tuple[Values, ...]:
    frames: list[Values] = []
    # Split only before a frame, since a number such as 1e+9 has a plus sign too.
    for part in re.split(rf" ?\+ ?(?=frame|{_TIMES})", text):
        found = _FRAME.fullmatch(part)
        if found is None:
            hint = "a frame looks like this: frame 67, frame 67 zeros, or frame [1 2.5 -3]"
            raise ScenarioError(f"cannot read this frame: {part:.60}", hint)
        times = _times(found[1])
        cause = f"a write holds from 1 to {MOST_FRAMES_IN_A_WRITE:,} frames"
        _require(0 < times <= MOST_FRAMES_IN_A_WRITE - len(frames), cause)
        frames += [_values(found[2])] * times
    return tuple(frames)


def _values(text: str) -> Values:
    if text.startswith("["):
        words: list[int] = []
        for times, element in re.findall(rf"({_TIMES})?(\S+)", text[1:-1].replace(", ", " ")):
            words += [_element(element)] * _times(times)
        _require(len(words) <= MAX_ELEMENTS, f"an array has at most {MAX_ELEMENTS:,} elements")
        return Values(len(words), literal=tuple(words))
    described, _, seed = text.partition(" seed ")
    length, _, pattern = described.partition(" ")
    _require(int(length) <= MAX_ELEMENTS, f"an array has at most {MAX_ELEMENTS:,} elements")
    return Values(int(length), pattern, int(seed) if seed else None)


def _element(text: str) -> int:
    try:
        if re.fullmatch("0x[0-9a-f]{8}", text):
            word = int(text, 16)
        else:
            word = int.from_bytes(struct.pack(">f", float(text)))
    except (ValueError, OverflowError):
        hint = "write numbers with spaces between them, or their bits: [2.5 -0 inf 0x7fc00001]"
        raise ScenarioError(f"`{text:.40}` is not a float32", hint) from None
    is_signalling = word & MAGNITUDE > INFINITY and not word & QUIET
    _require(not is_signalling, f"{text} is a signalling NaN, which a correct port may alter")
    return word


_FIELDS: dict[str, Callable[[str], Any]] = {
    "size": _size,
    "ranks": _ranks,
    "peers": _ranks,
    "seconds": _seconds,
    "deadline": _deadline,
    "bad_index": _index,
    "frames": _frames,
    "values": _values,
    "verb": str,
    "how": str,
    "kind": str,
    "has_small_buffers": bool,
    "is_in_rank": bool,
}
