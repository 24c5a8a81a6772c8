"""Reads and updates lists of known failures, which have one glob a line and `#` comments.

A *finding* is a bug that a checker, such as a sanitizer, has reported. Findings and the user's
scenario files have case ids too, but these ids differ from run to run.
"""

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

# Each glob is matched against each case, so these limits bound the time that a list takes.
_MOST_GLOBS = 5000
_LONGEST_GLOB = 300
_HEADING = "# Known failures of: "
_HEADING_LINE = re.compile(rf"^[ \t]*{_HEADING}(.*)$", re.MULTILINE)


def heading(owner: str) -> str:
    """Return the comment line that names a list's owner, which is a command like `run my-port`."""
    return _HEADING + owner


def owner_of(text: str) -> str | None:
    found = _HEADING_LINE.search(text)
    return _one_line(found[1]) if found else None


def read_globs(name: str, cases: Sequence[Case]) -> list[str]:
    if name.startswith(SHIPPED_PREFIX) and name not in SHIPPED:
        raise NoVerdictError(f"no built-in list is called {name}", f"use {' or '.join(SHIPPED)}")
    path = SHIPPED.get(name, Path(name))
    globs = numbered_globs(read_text(path), path)
    for glob, number in globs.items():
        require_listable(glob, cases, f"{path}:{number}")
    return list(globs)


def covers(glob: str, case: Case) -> bool:
    """True if the glob lists the case as a known failure.

    A broad glob such as `*` must not hide a finding or a scenario file by accident. So the glob
    must start with `process.` for a finding, and contain `/scenario/` for a file.
    """
    if case.role == FILE_ROLE:
        return f"/{FILE_ROLE}/" in glob and case.matches(glob)
    if case.role != FINDING_ROLE:
        return case.matches(glob)
    return glob.startswith("process.") and (case.matches(glob) or NO_CHECKER_REPORT.matches(glob))


def vanished_findings(globs: Iterable[str], results: Sequence[CaseResult]) -> list[str]:
    """Return the globs of listed findings that no result matches.

    Data races are left out, because a race does not show in every run.
    """
    return [
        glob
        for glob in globs
        if glob.startswith(FINDING_PREFIX)
        and not glob.startswith(f"{FINDING_PREFIX}data-race")
        and not any(result.case.matches(glob) for result in results)
    ]


def require_listable(glob: str, cases: Sequence[Case], place: str) -> None:
    """Refuse a glob that matches no case, unless it is for a finding or a scenario file."""
    if not (glob.startswith(FINDING_PREFIX) or f"/{FILE_ROLE}/" in glob):
        # An interop run can fail the whole-run cases, although they are not among its cases.
        require_match(glob, [*cases, *WHOLE_RUN_CASES], place)


def numbered_globs(text: str, path: Path) -> dict[str, int]:
    """Map each glob to the number of the first line that has it."""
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
    """Refuse a glob that matches none of the cases, and suggest a better spelling."""
    if any(case.matches(glob) for case in cases):
        return
    if glob.startswith(FINDING_PREFIX):
        hint = "the `rerun` line of its report names the cases that show it"
        raise NoVerdictError(f"{place}: {glob} is a checker's finding, and no case to run", hint)
    # Give each case id the form of the glob, so that `frame.emty/*` is matched to `frame.empty/*`.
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
    """Return the list with the run's failures added and its stale lines removed.

    A line is stale if a case that it covers has passed, or if `is_complete` and its finding has
    vanished. A stale line with a comment by the user is commented out instead of removed. If
    `is_own` is false, the list may belong to another port, so every stale line is commented out.
    """
    # A listed case always gets a fresh process, so a failure that needs reuse counts as a pass.
    passes = [
        result for result in results if result.outcome == "pass" or result.is_only_when_reused
    ]
    # `splitlines` would also split a comment at a form feed.
    old_lines = old_text.removesuffix("\n").split("\n") if old_text else []
    old_globs = set(map(_glob_of, old_lines)) - {""}
    stale = {glob for glob in old_globs if any(covers(glob, result.case) for result in passes)}
    if is_complete:
        stale.update(vanished_findings(old_globs, results))
    # Comments that only quote a rule were written by the suite. Any other comment is kept once.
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
        # If a checker ended the case's process, the finding's own line excuses the case.
        is_listable = not (result.is_only_when_reused or result.was_ended_by_checker)
        must_be_listed = was_listed or (result.is_problem and is_listable)
        if must_be_listed and not any(covers(glob, result.case) for glob in old_globs - stale):
            reason = _one_line(result.diagnosis or result.case.rule.text)
            lines.append(f"{result.case.id}  # {reason}")
    if any(map(_glob_of, lines)):
        lines.insert(0, heading(owner))
    return "".join(f"{line}\n" for line in lines)


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _glob_of(line: str) -> str:
    """Return the line's glob, without the comment, byte-order marks or zero-width spaces."""
    return line.partition("#")[0].strip().strip("\ufeff\u200b")
