"""Recognises and parses each checker's reports.

A report starts with a heading. A heading alone proves nothing, since any log may quote one. It
counts only if a stack follows it, or if it has the full form that only its checker writes.
"""

import re
from dataclasses import dataclass

from conformance.model.ending import LEAK, RACE, CheckerReport
from conformance.system.checkers.stacks import Stack, frame_of, stacks_in

# Every heading contains one of these clues, which are far quicker to search for than the headings.
_CLUES = [
    re.compile(clue)
    for clue in (
        b"Sanitizer: ",
        b" leak of ",
        b": runtime error: ",
        b"DATA RACE",
        rb"== (?<=\d== )",
    )
]
LAST_LINE = re.compile(r"SUMMARY: \w+Sanitizer|={18}$")

_SHOWN_LINES = 40
_MOST_LINES_BEFORE_STACK = 5
# UBSan's messages start with one of these. Another program's logger may print `runtime error:` too.
_UNDEFINED = (
    r"(?:un)?signed integer overflow: |negation of \S+ cannot|division (?:by zero$|of \S+ by -1)"
    r"|shift exponent -?\d|left shift of |index -?\d+ out of bounds for type"
    r"|(?:load of|store to|reference binding to|member (?:access within|call on)|\w+ call on"
    r"|(?:down|up)?cast of|cast to virtual base of) (?:null pointer|(?:misaligned )?address 0x)"
    r"|load of value |null pointer (?:passed as argument|returned from)|applying (?:non-)?zero offs"
    r"|pointer index expression with|(?:addition|subtraction) of unsigned offset"
    r"|\S+ is outside the range of representable|variable length array bound|passing zero to"
    r"|execution reached (?:an unreachable|the end)|implicit conversion from type"
    r"|call to function \S+ through pointer|assumption of \d+ byte alignment"
)
_VALGRIND_ERRORS = (
    r"Invalid (?:read|write|free)|Mismatched free|Conditional jump or move|Use of uninitialised"
    r"|Syscall param|Source and destination overlap|Argument '\w+' of function|Jump to the invalid"
    r"|[\d,]+ (?:\(.*\) )?bytes in [\d,]+ blocks are (?:definitely|possibly) lost"
    r"|Possible data race|Conflicting (?:load|store)|Thread #\d+(?::| unlocked)|realloc\(\) with"
    r"|Invalid (?:alignment|size)|Mismatched (?:new|aligned)|Process terminating with default"
)


@dataclass(frozen=True)
class Format:
    """The heading of one kind of report."""

    # If this name is empty, the heading gives the name, and any report but a leak is fatal.
    checker: str
    heading: re.Pattern[str]
    # A heading that matches this pattern needs no stack. The default matches nothing.
    whole_form: re.Pattern[str] = re.compile(r"(?!)")


_UBSAN = Format(
    "UndefinedBehaviorSanitizer",
    re.compile(r"(?<!\S)(?P<source>\S+(?::\d+|\+0x[0-9a-f]+\))): runtime error: (?P<what>.+)"),
    re.compile(rf".*[\d)]: runtime error: (?:{_UNDEFINED})"),
)
_FORMATS = (
    _UBSAN,
    Format(
        "",
        re.compile(r"==\d+== ?(?:ERROR|WARNING): (?P<checker>\w+Sanitizer): (?P<what>.+)"),
        # The process may be killed while it looks up the names for its stack.
        re.compile(r"==\d+==ERROR: \w+: \S+ on (?:unknown )?address 0x[0-9a-f]+ \(?(?:at )?pc 0x"),
    ),
    Format("LeakSanitizer", re.compile(r"(?P<what>(?:Direct|Indirect) leak) of \d+ byte\(s\) in")),
    Format("ThreadSanitizer", re.compile(r"WARNING: ThreadSanitizer: (?P<what>.+) \(pid=\d+\)$")),
    Format("Go's race detector", re.compile(r"WARNING: (?P<what>DATA RACE)$")),
    Format("valgrind", re.compile(rf"==(?:[\d:.]+ )?\d+== (?P<what>(?:{_VALGRIND_ERRORS}).*)")),
)

# The first pattern that matches a heading gives its kind. If none does, the heading's words do.
_KINDS = {
    r"(?i)data race|^Conflicting ": RACE,
    r"^(?:Direct|Indirect) leak|^detected memory leaks| lost in loss record": LEAK,
    r"^attempting double-free": "double-free",
    r"^attempting free": "bad-free",
    r"^requested allocation size|^(?:allocator is )?out of memory|has a fishy": "failed allocation",
    r"^Process terminating": "fatal signal",
    r"^Conditional jump": "use of uninitialised value",
    r"^left shift of (?!negative)": "left shift overflow",
    r"^negation of": "negation overflow",
    r"^division of": "division overflow",
    r" with insufficient space": "access beyond an object",
    r"^load of value": "load of an invalid value",
    r" is outside the range of representable": "float cast overflow",
}
# This matches where a heading's kind of fault ends and its details begin.
_DETAILS = re.compile(
    r"[:,]| \(| /| (?:on (?:unknown )?(?:address|0x)|(?:of|for|from) (?:\S+ )?(?:type|size)|with)\b"
)
_NUMBERS = re.compile(r"(?<!\S)(?:-?\d\S*|#\d+|'[^']*')|\(\)")
# A refused allocation can cause these kinds of crash.
_ABORTS = re.compile(
    r"failed allocation|(?:calloc|reallocarray) parameters overflow|stack-overflow|fatal signal"
    r"|SEGV|ABRT|BUS|ILL|TRAP|.*null pointer.*"
)
_NEAR_NULL = re.compile(r"== +Address 0x[0-9a-f]{1,3} is not stack'd")


def has_clue(text: bytes) -> bool:
    return any(clue.search(text) for clue in _CLUES)


def is_heading(line: str) -> bool:
    return any(form.heading.search(line) for form in _FORMATS)


def report_of(lines: list[str]) -> CheckerReport | None:
    """Parse a heading and the lines after it. Return None if they are not a real report."""
    form, heading = next(
        (form, found) for form in _FORMATS if (found := form.heading.search(lines[0]))
    )
    stacks = stacks_in(lines)
    is_complete = bool(LAST_LINE.search(lines[-1]))
    has_stack = stacks and (is_complete or stacks[0].start <= _MOST_LINES_BEFORE_STACK)
    if not (has_stack or form.whole_form.match(lines[0])):
        return None
    if not is_complete:
        # Some reports have no last line, so cut off the unrelated log that follows.
        lines = lines[: stacks[-1].end + 2] if stacks else lines[:1]
    kind, text = _kind_of(heading["what"]), "\n".join(lines[:_SHOWN_LINES]).rstrip()
    place = stacks[0].place if stacks else ""
    if kind == RACE:
        place = _place_of_race(stacks)
    if form is _UBSAN:
        # UBSan's heading gives a place. Prefer the stack only if that place is in a library.
        source = frame_of(heading["source"])
        if not (source.is_library and stacks):
            place = source.place
    is_abort = bool(_ABORTS.fullmatch(kind) or _NEAR_NULL.search(text))
    is_fatal = (not form.checker and kind != LEAK) or kind == "fatal signal"
    return CheckerReport(form.checker or heading["checker"], kind, place, text, is_abort, is_fatal)


def _kind_of(words: str) -> str:
    for pattern, kind in _KINDS.items():
        if re.search(pattern, words):
            return kind
    before_details = _DETAILS.split(re.sub(r"^Thread #\d+:", "", words))[0]
    kind = " ".join(_NUMBERS.sub("", before_details).split())
    return kind if kind.isupper() else kind[:1].lower() + kind[1:]


def _place_of_race(stacks: list[Stack]) -> str:
    """Return the place of a race's write, the same whichever access the report lists first."""
    accesses = stacks[:2]
    writes = [stack for stack in accesses if "write" in stack.caption.lower()]
    return min(stack.place for stack in writes or accesses[:1])
