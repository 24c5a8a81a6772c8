"""Prints the terminal report: progress while cases run, then the causes and a summary."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from conformance.model.capture import CapturedWorld
from conformance.model.results import CaseResult, Cell, ProblemGroup, Run
from conformance.reports import capture, summary
from conformance.reports.escaping import printable
from conformance.reports.text import describe

if TYPE_CHECKING:
    from rich.progress import Progress

_DETAILED_MUST_CAUSES = 3
_DETAILED_SHOULD_CAUSES = 6
_LISTED_CAUSES = 13
_LISTED_ROUNDS = 20
_PLAIN_PROGRESS_STEP = 100
_PIPE_WIDTH = 160
_VERDICT_STYLES = {"pass": "bold green", "fail": "bold red", "error": "bold red"}


class Terminal:
    def __init__(self, stream: TextIO) -> None:
        self.console = Console(
            file=stream,
            markup=False,
            emoji=False,
            highlight=False,
            width=None if stream.isatty() else _PIPE_WIDTH,
        )
        self._progress: Progress | None = None
        self._problems = 0
        self._announced_titles: set[str] = set()

    @property
    def can_animate(self) -> bool:
        return self.console.is_interactive and not os.environ.get("CI")

    def say(self, text: str = "", style: str = "") -> None:
        self.console.print(Text(printable(text), style), soft_wrap=True)

    def introduce(self, run: Run) -> None:
        subjects = ", ".join(f"{name} ({said[:60]})" for name, said in run.greetings.items())
        self.say(subjects, "bold")
        for line in summary.source_lines(run.sources):
            self.say(line)

    def header(self, run: Run, timeout: float) -> None:
        self.introduce(run)
        cases, gating = summary.count_of_cases(run.selected), summary.gating_words(run)
        self.say(f"{cases}; {gating}; timeout {timeout:g} s; seed {run.seed}")

    @contextmanager
    def showing_progress(self, run: Run) -> Iterator[None]:
        if not self.can_animate:
            yield
            return
        # This module is slow to import, and most runs have no terminal.
        from rich import progress

        columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
        self._progress = progress.Progress(
            *columns,
            progress.TextColumn("{task.description}", markup=False),
            console=self.console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._progress.add_task("", total=run.selected)
        with self._progress:
            yield

    def case_ended(self, run: Run, result: CaseResult) -> None:
        done = len(run.results)
        if result.is_problem:
            self._problems += 1
        # Print the first case of each cause at once, so that the user can stop a long run early. A
        # failure that is blamed on another rule is left to that rule's own case.
        if (
            result.is_problem
            and not result.other_rule
            and result.title not in self._announced_titles
        ):
            self._announced_titles.add(result.title)
            line = f"{summary.outcome_word(run, result)} ({result.rule.level}) {result.case.id}"
            parts = [line, result.setup_note, result.diagnosis or result.trigger]
            self.say(": ".join(filter(None, parts)), "red" if run.gates(result) else "yellow")
        if self._progress:
            self._progress.update(
                self._progress.task_ids[0], completed=done, description=result.case.rule.id
            )
        elif done % _PLAIN_PROGRESS_STEP == 0:
            self.say(
                f"{done} of {run.selected} cases done, failures and warnings: {self._problems}"
            )

    def report(self, run: Run, *, verbose: bool, stopped_early: bool) -> None:
        for world in summary.shown_worlds(run):
            self._show_world(world, verbose=verbose)
        causes = run.causes()
        detailed = causes if verbose or run.capture else _causes_to_detail(causes)
        for cause in detailed:
            self.say()
            self.say(_headline(cause), "bold red" if cause.gates else "bold yellow")
            self.say("\n".join(f"  {line}" for line in describe(cause.results[0])))
        if len(causes) > min(len(detailed), 1):
            self._list(causes, len(causes) if verbose else _LISTED_CAUSES)
        if len(causes) > len(detailed):
            self.say("-v shows the evidence for every cause; --html FILE, for every case", "dim")
        if run.results:
            self.say()
            self.console.print(_matrix(run) if run.members else _groups(run))
        self._closing_lines(run, stopped_early=stopped_early)

    def _show_world(self, world: CapturedWorld, *, verbose: bool) -> None:
        self.say(capture.title(world), "bold")
        rounds = capture.round_rows(world, None if verbose else _LISTED_ROUNDS)
        for columns, rows in (
            (capture.MEMBER_COLUMNS, capture.member_rows(world)),
            (capture.ROUND_COLUMNS, rounds),
        ):
            # A rich table would be too slow for the tens of thousands of rows of a long capture.
            widths = [max(map(len, column)) for column in zip(columns, *rows, strict=True)]
            lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in [columns, *rows]]
            if rows:
                self.say("\n".join([*lines, ""]))
        if words := capture.waiting_words(world):
            self.say(words)

    def _list(self, causes: list[ProblemGroup], most: int) -> None:
        self.say()
        for cause in causes[:most]:
            self.say(_headline(cause), "red" if cause.gates else "yellow")
        if len(causes) > most:
            self.say(f"and {len(causes) - most} more")

    def _closing_lines(self, run: Run, *, stopped_early: bool) -> None:
        for name, reason in run.left_out.items():
            self.say(f"left out {name}: {reason}", "yellow")
        skips = [result.message for result in run.results if result.outcome == "skipped"]
        for message in dict.fromkeys(skips):
            self.say(f"skipped: {message}", "dim")
        # The unjudged rules show the limits of a pass. After a failure, they would only push its
        # cause off the screen.
        if run.verdict != "fail":
            for reason, rules in summary.unjudged(run).items():
                self.say(f"not judged, since {reason}: {rules}", "dim")
        for note in summary.notes(run):
            self.say(f"note: {note}", "yellow")
        warnings = [result for result in run.results if result.is_problem and not run.gates(result)]
        if warnings:
            count = summary.count_of_cases(len(warnings))
            is_uncertain = any(result.is_uncertain for result in warnings)
            what = "may show a fault" if is_uncertain else "of should rules did not pass"
            self.say(f"warning: {count} {what}; with --strict, that fails the run", "yellow")
        if not run.error and run.selected > len(run.results) and not stopped_early:
            self.say("after many hangs, the other cases were not run; --every-hang runs them all")
        self.say(summary.suite_words(run), "dim")
        line = f"{summary.verdict_words(run)}: {summary.tally_words(run)} in {run.seconds:.1f} s"
        self.say(line, _VERDICT_STYLES[run.verdict])


def _causes_to_detail(causes: list[ProblemGroup]) -> list[ProblemGroup]:
    """Choose the causes whose evidence is printed without -v.

    Failed `must` cases mostly share one fault, so a few are enough. Failed `should` rules tend to
    be separate faults, so more are shown, if they gate and no `must` rule failed. An outdated list
    of known failures is always shown.
    """
    stale = [cause for cause in causes if cause.results[0].outcome == "unexpected-pass"]
    gating = [cause for cause in causes if cause.gates and cause not in stale]
    musts = [cause for cause in gating if cause.results[0].rule.level == "must"]
    return (musts[:_DETAILED_MUST_CAUSES] or gating[:_DETAILED_SHOULD_CAUSES]) + stale


def _headline(cause: ProblemGroup) -> str:
    return f"{'FAIL' if cause.gates else 'warn'}  {cause.title} ({summary.extent(cause)})"


def _groups(run: Run) -> Table:
    table = Table("rules", box=None, pad_edge=False)
    table.add_column("must", justify="right")
    table.add_column("should", justify="right")
    table.add_column("")
    for group, results in summary.by_group(run).items():
        scores = [_score(run, level) for level in summary.by_level(results)]
        table.add_row(group, *scores, summary.not_passed_words(run, results))
    return table


def _score(run: Run, results: list[CaseResult]) -> Text:
    style = "green" if all(result.outcome == "pass" for result in results) else "yellow"
    style = "red" if any(map(run.gates, results)) else style
    return Text(summary.score(results), style) if results else Text("-")


def _matrix(run: Run) -> Table:
    table = Table("coordinator \\ worker", box=None, pad_edge=False)
    # At this width, "NAME as ROLE" wraps between words and no name is broken.
    width = max(map(len, [*run.members, "as coordinator"]))
    for heading in (*run.members, "mixed"):
        table.add_column(heading, max_width=width, overflow="fold")
    for coordinator, cells in summary.matrix(run).items():
        table.add_row(coordinator, *map(_cell, cells))
    return table


def _cell(cell: Cell) -> Text:
    if cell.problems:
        return Text("\n".join(["FAIL", *cell.at_fault]), "red")
    if any(result.outcome == "known-failure" for result in cell.results):
        return Text("known", "yellow")
    has_passed = any(result.outcome == "pass" for result in cell.results)
    return Text("ok", "green") if has_passed else Text("-")
