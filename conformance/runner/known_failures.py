"""Known-failures files: one glob a line, and `#` comments."""

import functools
from collections.abc import Sequence
from pathlib import Path

from conformance.cases.registry import all_cases
from conformance.implementations.builtin import SOURCES
from conformance.model.case import BOTH, WORLD, Case
from conformance.model.errors import NoVerdictError, did_you_mean
from conformance.model.results import CaseResult
from conformance.runner.textfile import read_text

SHIPPED = {"builtin:rust": SOURCES / "rust-known-failures.txt"}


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
    globs = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if glob := _glob_of(line):
            require_match(glob, cases, f"{path}:{number}")
            globs.append(glob)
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
    """A list of exactly the failures in these results, which keeps the lines that still hold."""
    passes = [result for result in results if result.outcome in ("pass", "unexpected-pass")]
    others = [result for result in results if result.outcome not in ("pass", "unexpected-pass")]
    failures = [r for r in results if r.outcome in ("fail", "unsupported", "known-failure")]
    lines, globs = [], []
    for line in old_text.splitlines():
        glob = _glob_of(line)
        if not glob or (
            any(result.case.matches(glob) for result in others)
            and not any(predicts_failure(glob, result.case) for result in passes)
        ):
            lines.append(line)
            globs.append(glob)
    for result in failures:
        if not any(result.case.matches(glob) for glob in globs):
            reason = " ".join((result.diagnosis or result.case.rule.text).split())
            lines.append(f"{result.case.id}  # {reason}")
    return "".join(f"{line}\n" for line in lines)


def _glob_of(line: str) -> str:
    return line.partition("#")[0].strip().strip("\ufeff\u200b")
