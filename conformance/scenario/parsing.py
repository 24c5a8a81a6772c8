"""From text to a scenario. Whether its steps make sense together is for the model to say."""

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
# A nearer deadline could pass, and the model would have to say when.
NEAREST_DEADLINE = 10


class ScenarioError(Exception):
    def __init__(self, cause: str, hint: str = "", line: int = 0) -> None:
        super().__init__(cause)
        self.cause, self.hint, self.line = cause, hint, line


_N = r"[0-9]{1,10}"
_RANKS = rf"{_N}(?:\.\.{_N})?"
_SECONDS = rf"(?P<seconds>{_N}(?:\.[0-9]{{1,9}})?) ?s"
_VALUES = rf"\[[^\]]*\]|{_N}(?: (?:{'|'.join(PATTERNS)}))?(?: seed {_N})?"
_WHO = rf"(?P<ranks>{_RANKS})"
_PEER = rf"(?:(?P<peers>{_RANKS})|index (?P<bad_index>{_N}))"
_UP_TO = rf"up to byte (?P<up_to>{_N})"
_ROUTE = (
    rf"(?P<sender>{_N}) to (?P<receiver>{_N}) at byte (?P<offset>{_N})"
    r"(?P<is_in_rank> of the rank)? ?: ?"
)
_FRAME = re.compile(rf"(?:({_N}) x )?frame ({_VALUES})")

# The groups of a form are the fields of its step.
_FORMS: list[tuple[Callable[..., Step], str]] = [
    (
        NewWorld,
        rf"world (?P<size>{_N}), ?port is (?:rank (?P<port>{_N})|every rank)"
        rf"(?P<has_small_buffers>, ?small buffers)?(?:, ?deadline (?P<deadline>{_N}) ?s)?",
    ),
    (Wait, rf"wait(?: {_SECONDS})?"),
    (Call, rf"{_WHO} (?P<verb>send) (?P<values>{_VALUES}) to {_PEER}"),
    (Call, rf"{_WHO} (?P<verb>recv) from {_PEER}"),
    (Call, rf"{_WHO} (?P<verb>allreduce|aggregate) (?P<values>{_VALUES})"),
    (Call, rf"{_WHO} (?P<verb>close)"),
    (Sleep, rf"{_WHO} sleeps {_SECONDS}"),
    (Stop, rf"{_WHO} is stopped and continued"),
    (Join, rf"{_WHO} joins(?: as rank (?P<announces>{_N}))?(?: {_UP_TO})?"),
    (Write, rf"{_WHO} writes (?:the rest|{_UP_TO})"),
    (Write, rf"{_WHO} writes (?P<frames>(?:{_N} x )?frame .*?)(?: {_UP_TO})?"),
    (Read, rf"{_WHO} (?P<how>reads again|reads slowly|stops reading)"),
    (End, rf"{_WHO} (?P<how>half-closes|closes|resets)"),
    (Fault, rf"{_ROUTE}(?P<kind>delay|stall|partition) {_SECONDS}"),
    (Fault, rf"{_ROUTE}(?P<kind>chop|throttle|kill) (?P<number>{_N})"),
    (Fault, rf"{_ROUTE}(?P<kind>stop) (?P<number>{_N}) for {_SECONDS}"),
    (Fault, rf"{_ROUTE}(?P<kind>reset|cut)"),
]
# By the word that tells what a line is meant to be.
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
    # The steps so far of the scenario and of each open repeat.
    blocks: list[list[Step]] = [[]]
    repeats: list[Repeat] = []
    counted, spelt, size = 0, 0, 1
    for number, raw in enumerate(text.split("\n"), 1):
        # Files that were joined have a byte-order mark in the middle.
        line = " ".join(raw.partition("#")[0].replace("\ufeff", "").lower().split())
        try:
            if line == "end":
                _require(repeats, "this `end` has no `repeat`")
                opening, steps = repeats.pop(), tuple(blocks.pop())
                _require(steps, "this repeat has no steps")
                blocks[-1].append(Repeat(opening.times, steps, line=opening.line))
            elif found := re.fullmatch(rf"repeat ({_N})", line):
                _require(int(found[1]), "a repeat needs at least one turn")
                _require(len(repeats) < DEEPEST_REPEAT, f"repeats nest only {DEEPEST_REPEAT} deep")
                repeats.append(Repeat(int(found[1]), (), line=number))
                blocks.append([])
            elif found := re.fullmatch(rf"version ({_N})", line):
                cause = f"this is version {found[1]}, and this release reads version {VERSION}"
                _require(int(found[1]) == VERSION, cause)
            elif line:
                spelt += _elements_in_runs(line)
                _require(spelt <= MAX_ELEMENTS, f"over {MAX_ELEMENTS:,} elements are written out")
                blocks[-1].append(step := _step(line, number))
                size = step.size if isinstance(step, NewWorld) and not step.port else size
                counted += _count_in(repeats, step, size)
                _require(counted <= MOST_STEPS, f"this makes more than {MOST_STEPS:,} steps")
        except ScenarioError as error:
            raise ScenarioError(error.cause, error.hint, number) from None
    if repeats:
        raise ScenarioError("this `repeat` has no `end`", line=repeats[-1].line)
    if not blocks[0]:
        raise ScenarioError("the file has no steps", f"start with `{_EXAMPLES['world']}`", 1)
    return tuple(blocks[0])


def _elements_in_runs(line: str) -> int:
    return sum(map(int, re.findall(rf"({_N}) x (?!frame)", line)))


def _count_in(repeats: list[Repeat], step: Step, size: int) -> int:
    """A coordinator's round counts once for each worker."""
    is_round = isinstance(step, Call) and step.verb in ("allreduce", "aggregate")
    more = max(size - 2, 0) if isinstance(step, Call) and is_round and 0 in step.ranks else 0
    return math.prod(repeat.times for repeat in repeats) * (count_steps((step,)) + more)


def _require(condition: object, cause: str) -> None:
    if not condition:
        raise ScenarioError(cause)


def _step(line: str, number: int) -> Step:
    for kind, form in _FORMS:
        if found := re.fullmatch(form, line):
            given = {name: text for name, text in found.groupdict().items() if text is not None}
            fields = {name: _FIELDS.get(name, int)(text) for name, text in given.items()}
            return kind(**({"port": None} if kind is NewWorld else {}) | fields, line=number)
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
    _require(float(text) <= LONGEST_WAIT, f"the longest time is {LONGEST_WAIT} s")
    _require(float(text) == round(float(text), 3), "a time is a whole number of milliseconds")
    return float(text)


def _deadline(text: str) -> int:
    cause = f"a deadline is from {NEAREST_DEADLINE} s to a day"
    _require(NEAREST_DEADLINE <= int(text) <= 86_400, cause)
    return int(text)


def _index(text: str) -> int:
    _require(int(text) < 2**31, "a peer index is below 2^31")
    return int(text)


def _frames(text: str) -> tuple[Values, ...]:
    frames: list[Values] = []
    # A plus sign between brackets belongs to a number.
    for part in re.split(r" ?\+ ?(?=frame|[0-9]{1,10} x )", text):
        found = _FRAME.fullmatch(part)
        if found is None:
            hint = "a frame looks like this: frame 67, frame 67 zeros, or frame [1 2.5 -3]"
            raise ScenarioError(f"cannot read this frame: {part:.60}", hint)
        times = int(found[1] or 1)
        cause = f"a write holds from 1 to {MOST_FRAMES_IN_A_WRITE:,} frames"
        _require(0 < times <= MOST_FRAMES_IN_A_WRITE - len(frames), cause)
        frames += [_values(found[2])] * times
    return tuple(frames)


def _values(text: str) -> Values:
    if text.startswith("["):
        runs = re.findall(rf"(?:({_N}) x )?(\S+)", text[1:-1].replace(", ", " "))
        literal = tuple(word for times, one in runs for word in [_element(one)] * int(times or 1))
        _require(len(literal) <= MAX_ELEMENTS, f"an array has at most {MAX_ELEMENTS:,} elements")
        return Values(len(literal), literal=literal)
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
        raise ScenarioError(f"`{text:.40}` is no float32", hint) from None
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
