"""Known-failures files: one glob a line, and `#` comments."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from conformance.config.textfile import read_text
from conformance.implementations.builtin import SOURCES
from conformance.model.case import FILE_ROLE, Case
from conformance.model.ending import (
    FINDING_PREFIX,
    FINDING_ROLE,
    NO_CHECKER_REPORT,
    WHOLE_RUN_CASES,
)
from conformance.model.errors import NoVerdictError, did_you_mean
from conformance.model.results import CaseResult
from conformance.spec.rules import RULES

SHIPPED_PREFIX = "builtin:"
SHIPPED = {"builtin:rust": SOURCES / "rust-known-failures.txt"}

# Each glob is tried on each case.
_MOST_GLOBS = 5000
_LONGEST_GLOB = 300
_HEADING = "# Known failures of: "
_HEADING_LINE = re.compile(rf"^[ \t]*{_HEADING}(.*)$", re.MULTILINE)


def heading(owner: str) -> str:
    """The comment that says whose failures a list holds, such as those of `run my-port`."""
    return _HEADING + owner


def owner_of(text: str) -> str | None:
    found = _HEADING_LINE.search(text)
    return _one_line(found[1]) if found else None


def read_globs(name: str, cases: Sequence[Case]) -> list[str]:
    if name.startswith(SHIPPED_PREFIX) and name not in SHIPPED:
        raise NoVerdictError(f"no list is shipped as {name}", f"there is {', '.join(SHIPPED)}")
    path = SHIPPED.get(name, Path(name))
    globs = numbered_globs(read_text(path), path)
    for glob, number in globs.items():
        require_listable(glob, cases, f"{path}:{number}")
    return list(globs)


def covers(glob: str, case: Case) -> bool:
    """A glob covers a finding or a scenario file only if it says so, and never by accident."""
    if case.role == FILE_ROLE:
        return f"/{FILE_ROLE}/" in glob and case.matches(glob)
    if case.role != FINDING_ROLE:
        return case.matches(glob)
    return glob.startswith("process.") and (case.matches(glob) or NO_CHECKER_REPORT.matches(glob))


def vanished_findings(globs: Iterable[str], results: Sequence[CaseResult]) -> list[str]:
    """The listed findings that a complete run has not met. A race need not show every time."""
    return [
        glob
        for glob in globs
        if glob.startswith(FINDING_PREFIX)
        and not glob.startswith(f"{FINDING_PREFIX}data-race")
        and not any(result.case.matches(glob) for result in results)
    ]


def require_listable(glob: str, cases: Sequence[Case], place: str) -> None:
    """Findings and scenario files differ from run to run, and interop judges its processes too."""
    if not (glob.startswith(FINDING_PREFIX) or f"/{FILE_ROLE}/" in glob):
        require_match(glob, [*cases, *WHOLE_RUN_CASES], place)


def numbered_globs(text: str, path: Path) -> dict[str, int]:
    """Each glob, with the number of its first line."""
    globs: dict[str, int] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if glob := _glob_of(line):
            globs.setdefault(glob, number)
        if len(glob) > _LONGEST_GLOB:
            cause = f"a glob is longer than the limit of {_LONGEST_GLOB} characters"
            raise NoVerdictError(f"{path}:{number}: {cause}")
        if len(globs) > _MOST_GLOBS:
            cause = f"there are more globs than the limit of {_MOST_GLOBS:,}"
            raise NoVerdictError(f"{path}:{number}: {cause}")
    return globs


def require_match(glob: str, cases: Sequence[Case], place: str) -> None:
    if any(case.matches(glob) for case in cases):
        return
    if glob.startswith(FINDING_PREFIX):
        hint = "the `rerun` line of its report names the cases that show it"
        raise NoVerdictError(f"{place}: {glob} is a checker's finding, and no case to run", hint)
    # Spell out each case as deep as the glob goes, and keep its wildcards where they stand.
    parts = glob.split("/")
    spellings = {
        "/".join(
            typed if typed == "*" else right
            for typed, right in zip(parts, case.id.split("/"), strict=False)
        )
        for case in cases
    }
    spellings |= {f"{case.rule.group}.*" for case in cases}
    hint = did_you_mean(glob, spellings - {glob}, "`rules --cases` lists them all")
    if any(case.matches(f"{glob}/*") for case in cases):
        hint = f"did you mean {glob}/*?"
    raise NoVerdictError(f"{place}: {glob} matches no case", hint)


def updated_text(
    old_text: str,
    results: Sequence[CaseResult],
    owner: str,
    *,
    is_own: bool = True,
    is_complete: bool = True,
) -> str:
    """The list with these failures added, and without the lines that a pass has made stale.

    Unless the list is known to be the owner's, every such line stays as a comment.
    """
    # A listed case gets a fresh process, so one that fails only in a reused process would pass.
    passes = [
        result for result in results if result.outcome == "pass" or result.is_only_when_reused
    ]
    # Not splitlines, which also splits a comment at a form feed.
    old_lines = old_text.removesuffix("\n").split("\n") if old_text else []
    old_globs = set(map(_glob_of, old_lines)) - {""}
    stale = {glob for glob in old_globs if any(covers(glob, result.case) for result in passes)}
    if is_complete:
        stale.update(vanished_findings(old_globs, results))
    # A rule's text is our own comment, and one that many lines share is kept once.
    needless = {"", *(_one_line(rule.text) for rule in RULES.values())}
    lines = []
    for line in old_lines:
        comment = line.partition("#")[2].strip()
        if _glob_of(line) not in stale and not _HEADING_LINE.match(line):
            lines.append(line)
        elif _glob_of(line) and not (is_own and comment in needless):
            lines.append(f"# no longer listed: {line.strip()}")
            needless.add(comment)
    for result in results:
        # A case that this host skipped was not tested, so it stays listed if it was.
        was_listed = result.outcome == "skipped" and any(map(result.case.matches, stale))
        # The line of a finding also excuses the cases whose process it ends.
        is_listable = not (result.is_only_when_reused or result.was_ended_by_checker)
        is_due = was_listed or (result.is_problem and is_listable)
        if is_due and not any(covers(glob, result.case) for glob in old_globs - stale):
            reason = _one_line(result.diagnosis or result.case.rule.text)
            lines.append(f"{result.case.id}  # {reason}")
    if any(map(_glob_of, lines)):
        lines.insert(0, heading(owner))
    return "".join(f"{line}\n" for line in lines)


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _glob_of(line: str) -> str:
    return line.partition("#")[0].strip().strip("\ufeff\u200b")
