"""Renders the Markdown report, small enough for a CI job summary.

An adapter's text appears only as code, so that it is never read as markup.
"""

import re
import string
from collections.abc import Iterable, Iterator

from conformance.model.results import CaseResult, Cell, ProblemGroup, Run
from conformance.reports import capture, summary
from conformance.reports.escaping import printable
from conformance.reports.text import describe

# GitHub drops a step's summary at 1 MiB, and a step may write several reports.
MOST_BYTES = 200_000

_CUT_NOTICE = "_This summary is cut short. The HTML and JSON reports hold every case._"
_LONGEST_LINE = 500
_MOST_ROUNDS = 60
# Long evidence keeps this many lines at each end. The first lines cover the transcript and reach
# the start of a crash in the log.
_FIRST_LINES, _LAST_LINES = 70, 25
# Only this many failures start with their evidence unfolded.
_OPEN_CAUSES = 3
_VERDICT_MARKS = {"pass": "✅", "fail": "❌", "error": "⛔"}
_TONE_MARKS = {"good": "✅", "quiet": "⚠️", "warn": "⚠️", "bad": "❌"}


def render(run: Run) -> str:
    blocks = []
    room = MOST_BYTES - len(_CUT_NOTICE) - 1
    for block in filter(None, _blocks(run)):
        room -= len(block.encode()) + 2
        if room < 0:
            blocks.append(_CUT_NOTICE)
            break
        blocks.append(block)
    return "\n\n".join(blocks) + "\n"


def _blocks(run: Run) -> Iterator[str]:
    subject = f"tcpreduce {'interop' if run.members else 'conformance'}"
    verdict = summary.verdict_words(run)
    yield f"## {_VERDICT_MARKS[run.verdict]} {subject} of {_code(run.implementation)}: {verdict}"
    seed = "" if run.unjudged else f"; seed {run.seed}"
    yield f"{summary.tally_words(run)} in {run.seconds:.1f} s; {summary.gating_words(run)}{seed}."
    if reason := summary.why_incomplete(run):
        yield f"**Incomplete:** {reason}."
    if run.error:
        yield f"**No verdict:**\n\n{_fenced(printable(run.error).splitlines())}"
    yield "\n".join(
        [f"- {_code(summary.suite_words(run))}"]
        + [f"- {_code(name)} greets with {_code(said)}" for name, said in run.greetings.items()]
        + [
            f"- {_code(name)} is built from {_code(source['origin'])}"
            f" (SHA-256 {_code(source['sha256'])})"
            for name, source in run.sources.items()
        ]
        + [f"- {_code(name)} is left out: {_code(why)}" for name, why in run.left_out.items()]
        + [f"- Note: {_code(note)}" for note in summary.notes(run)]
    )
    if run.results:
        yield _matrix(run) if run.members else _groups(run)
    for index, cause in enumerate(run.causes()):
        yield _cause(cause, is_open=cause.gates and index < _OPEN_CAUSES)
    for world in summary.shown_worlds(run):
        yield f"### {capture.title(world).capitalize()}"
        yield _table(capture.MEMBER_COLUMNS, capture.member_rows(world))
        if world.rounds:
            yield _table(capture.ROUND_COLUMNS, capture.round_rows(world, _MOST_ROUNDS))
        if words := capture.waiting_words(world):
            yield f"{words.capitalize()}."
    if reasons := summary.unjudged(run):
        lines = [f"- Since {reason}: `{rules}`" for reason, rules in reasons.items()]
        yield "\n".join(["### Not judged", "", *lines])
    yield _outcome_section("Known failures", run, "known-failure")
    yield _outcome_section("Skipped", run, "skipped")


def _groups(run: Run) -> str:
    rows = []
    for group, results in summary.by_group(run).items():
        scores = [
            f"{_mark(run, level)} {summary.score(level)}" if level else "-"
            for level in summary.by_level(results)
        ]
        rows.append([group, *scores, summary.not_passed_words(run, results)])
    return _table(["rules", "must", "should", "did not pass"], rows)


def _matrix(run: Run) -> str:
    rows = [
        [_code(coordinator), *(_cell(run, cell) for cell in cells)]
        for coordinator, cells in summary.matrix(run).items()
    ]
    return _table(["coordinator ↓ worker →", *map(_code, run.members), "mixed"], rows)


def _cell(run: Run, cell: Cell) -> str:
    if not cell.results:
        return "not run"
    outcome = f"{_mark(run, cell.results)} {summary.worst_outcome(cell.results)}"
    return f"{outcome}: {', '.join(map(_code, cell.at_fault))}" if cell.at_fault else outcome


def _mark(run: Run, results: list[CaseResult]) -> str:
    return _TONE_MARKS[summary.tone(run, results)]


def _cause(cause: ProblemGroup, *, is_open: bool) -> str:
    return (
        f"### {'❌ Failure' if cause.gates else '⚠️ Warning'}: {_code(cause.title)}\n\n"
        f"<details{' open' if is_open else ''}><summary>{summary.extent(cause)}</summary>\n\n"
        f"{_fenced(describe(cause.results[0]))}\n\n</details>"
    )


def _outcome_section(title: str, run: Run, outcome: str) -> str:
    """Return a table of the rules that have this outcome, each with its first case's reason."""
    by_rule = summary.by_rule(result for result in run.results if result.outcome == outcome)
    rows = [
        [rule.id, str(len(results)), _code(results[0].diagnosis or results[0].message or outcome)]
        for rule, results in by_rule.items()
    ]
    return f"### {title}\n\n{_table(['rule', 'cases', 'first reason'], rows)}" if rows else ""


def _table(head: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def _code(text: str) -> str:
    """Format text as inline code.

    Outside code, GitHub would turn even escaped text into links, mentions and emoji.
    """
    line = _clipped(printable(text).replace("\n", "\\n"))
    if line.strip() and not set(line) & set("`|"):
        return f"`{line}`"
    # A backtick would end a code span and a pipe would end a table cell, so use character
    # references.
    escaped = "".join(f"&#{ord(char)};" if char in string.punctuation else char for char in line)
    return f"<code>{escaped}</code>"


def _fenced(lines: list[str]) -> str:
    if (left_out := len(lines) - _FIRST_LINES - _LAST_LINES) > 0:
        lines = [*lines[:_FIRST_LINES], f"({left_out} more lines)", *lines[-_LAST_LINES:]]
    text = "\n".join(map(_clipped, lines))
    # The fence must be longer than any run of backticks inside it.
    fence = "`" + max(["``", *re.findall("`+", text)], key=len)
    return f"{fence}text\n{text}\n{fence}"


def _clipped(line: str) -> str:
    return line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]} [cut]"
