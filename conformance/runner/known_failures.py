"""Known-failures files: one glob a line, and `#` comments."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

from conformance.cases.registry import all_cases
from conformance.implementations.builtin import SOURCES
from conformance.model.case import BOTH, WORLD, Case
from conformance.model.errors import NoVerdictError, did_you_mean
from conformance.model.results import CaseResult
from conformance.runner.textfile import read_text
from conformance.spec.rules import GROUPS, RULES

SHIPPED = {"builtin:rust": SOURCES / "rust-known-failures.txt"}

# Each glob is tried on each case.
_MOST_GLOBS = 5000
_LONGEST_GLOB = 300
# Even a stale or misspelt glob has a group of rules, or a role, where an id has one.
_LIKE_A_GLOB = re.compile(
    rf"({'|'.join(GROUPS)})\.\S+|[\w-]+\.\*|[^\s/]+/(coordinator|worker|world|pair|mixed)/\S+"
)


@functools.cache
def _first_release() -> frozenset[str]:
    return frozenset(Path(__file__).with_name("first_release_cases.txt").read_text().split())


def _is_later(case: Case) -> bool:
    """The cases of `interop` have other roles, and are all of the first release."""
    return case.role in BOTH + WORLD and case.id not in _first_release()


def predicts_failure(glob: str, case: Case) -> bool:
    """Whether a pass makes this line stale. A pattern cannot have meant cases that came later."""
    return glob == case.id if _is_later(case) else case.matches(glob)


def excuses_unsupported(glob: str, case: Case) -> bool:
    """A later case that needs an optional request is no news, if its rule is listed already."""
    return _is_later(case) and any(it.matches(glob) for it in all_cases() if it.rule == case.rule)


def read_globs(name: str, cases: Sequence[Case]) -> list[str]:
    if name.startswith("builtin:") and name not in SHIPPED:
        raise NoVerdictError(f"no list is shipped as {name}", f"there is {', '.join(SHIPPED)}")
    path = SHIPPED.get(name, Path(name))
    globs = _numbered_globs(read_text(path), path)
    for glob, number in globs.items():
        require_match(glob, cases, f"{path}:{number}")
    return list(globs)


def read_for_rewriting(path: Path) -> str:
    """Rewriting drops the lines that match no case, which in any other file is all of them."""
    text = read_text(path)
    globs = _numbered_globs(text, path)
    strangers = [number for glob, number in globs.items() if not _could_be_listed(glob)]
    if len(strangers) > len(globs) / 2:
        cause = f"{path}:{strangers[0]}: this is not a known-failures list, so it is not rewritten"
        raise NoVerdictError(cause, "name another file, or delete this one first")
    return text


def _could_be_listed(glob: str) -> bool:
    if _LIKE_A_GLOB.fullmatch(glob):
        return True
    return bool(set(glob) & set("*?[")) and any(case.matches(glob) for case in all_cases())


def _numbered_globs(text: str, path: Path) -> dict[str, int]:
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


def updated_text(old_text: str, results: Sequence[CaseResult]) -> str:
    """A list of exactly these failures, with the lines that still hold and the user's comments."""
    passes = [result for result in results if result.outcome in ("pass", "unexpected-pass")]
    others = [result for result in results if result.outcome not in ("pass", "unexpected-pass")]
    failures = [r for r in results if r.outcome in ("fail", "unsupported", "known-failure")]
    # Not splitlines, which also splits a comment at a form feed.
    old_lines = old_text.removesuffix("\n").split("\n") if old_text else []
    globs = {
        glob
        for glob in set(map(_glob_of, old_lines))
        if any(result.case.matches(glob) for result in others)
        and not any(predicts_failure(glob, result.case) for result in passes)
    }
    # A rule's text is our own comment, and one that many lines share is kept once.
    needless = {"", *(_one_line(rule.text) for rule in RULES.values())}
    lines = []
    for line in old_lines:
        glob, comment = _glob_of(line), line.partition("#")[2].strip()
        if not glob or glob in globs:
            lines.append(line)
        elif comment not in needless:
            lines.append(f"# no longer listed: {line.strip()}")
            needless.add(comment)
    for result in failures:
        if not any(map(result.case.matches, globs)):
            reason = _one_line(result.diagnosis or result.case.rule.text)
            lines.append(f"{result.case.id}  # {reason}")
    return "".join(f"{line}\n" for line in lines)


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _glob_of(line: str) -> str:
    return line.partition("#")[0].strip().strip("\ufeff\u200b")
