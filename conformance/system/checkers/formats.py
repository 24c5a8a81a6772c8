"""What each checker's report looks like.

A heading alone is no report, since any log may mention one. It counts once a stack follows it, or
if it has the whole form that only its checker writes.
"""

import re
from dataclasses import dataclass

from conformance.model.ending import LEAK, RACE, CheckerReport
from conformance.system.checkers.stacks import Stack, frame_of, stacks_in

# Each heading holds one of these. Looking for them is far quicker than trying the headings.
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
# How UBSan's messages start. Another program's logger may print `runtime error:` too.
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
    # Empty for the sanitizers that name themselves in the heading, and then end the process.
    checker: str
    heading: re.Pattern[str]
    # A heading of this form needs no stack.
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

# The first that fits a heading gives its kind. Otherwise the heading's own words do.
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
# Where a heading turns from the kind of fault to its details.
_DETAILS = re.compile(
    r"[:,]| \(| /| (?:on (?:unknown )?(?:address|0x)|(?:of|for|from) (?:\S+ )?(?:type|size)|with)\b"
)
_NUMBERS = re.compile(r"(?<!\S)(?:-?\d\S*|#\d+|'[^']*')|\(\)")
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
    """From a heading and the lines after it."""
    form, heading = next((it, found) for it in _FORMATS if (found := it.heading.search(lines[0])))
    stacks = stacks_in(lines)
    is_complete = bool(LAST_LINE.search(lines[-1]))
    has_stack = stacks and (is_complete or stacks[0].start <= _MOST_LINES_BEFORE_STACK)
    if not (has_stack or form.whole_form.match(lines[0])):
        return None
    # Some reports have no last line, and the rest of the log just follows.
    length = len(lines) if is_complete else stacks[-1].end + 2 if stacks else 1
    kind, text = _kind_of(heading["what"]), "\n".join(lines[: min(length, _SHOWN_LINES)]).rstrip()
    place = _place_of_race(stacks) if kind == RACE else stacks[0].place if stacks else ""
    if form is _UBSAN and not ((source := frame_of(heading["source"])).is_library and stacks):
        place = source.place
    is_abort = bool(_ABORTS.fullmatch(kind) or _NEAR_NULL.search(text))
    is_fatal = (not form.checker and kind != LEAK) or kind == "fatal signal"
    return CheckerReport(form.checker or heading["checker"], kind, place, text, is_abort, is_fatal)


def _kind_of(words: str) -> str:
    for pattern, kind in _KINDS.items():
        if re.search(pattern, words):
            return kind
    kind = " ".join(
        _NUMBERS.sub("", _DETAILS.split(re.sub(r"^Thread #\d+:", "", words))[0]).split()
    )
    return kind if kind.isupper() else kind[:1].lower() + kind[1:]


def _place_of_race(stacks: list[Stack]) -> str:
    """Either access may come first, and the race must have the same name both ways."""
    accesses = stacks[:2]
    writes = [stack for stack in accesses if "write" in stack.caption.lower()]
    return min(stack.place for stack in writes or accesses[:1])
