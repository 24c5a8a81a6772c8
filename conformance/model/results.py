"""The results of a run, and the verdict that follows from them. No rendering."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from conformance.model.capture import Capture
from conformance.model.case import Case
from conformance.model.ending import NO_CHECKER_REPORT
from conformance.model.events import Event
from conformance.model.violation import Violation
from conformance.spec.rules import RULES, Rule

Outcome = Literal[
    "pass", "known-failure", "skipped", "fail", "unsupported", "unexpected-pass", "error"
]
Verdict = Literal["pass", "fail", "error"]

_VERDICTS: tuple[Verdict, ...] = ("pass", "fail", "error")
_SHOWN_EVENTS = 16


@dataclass(frozen=True)
class CaseResult:
    """Any text here may be an adapter's: a report must show it as text, never act on it."""

    case: Case
    outcome: Outcome
    seconds: float = 0.0
    # Set unless the outcome is a pass.
    message: str | None = None
    # What happened instead: wrong, error, crash, hang, unsupported or malformed.
    kind: str | None = None
    expected: str | None = None
    seen: str | None = None
    diagnosis: str | None = None
    # The number that the failure depends on, such as "from round 256".
    trigger: str | None = None
    # Whether it failed in a step that is marked as set-up; the rule that it broke, if not its own.
    in_setup: bool = False
    other_rule: Rule | None = None
    # The smallest failing input of a generated case.
    example: str | None = None
    # The rule that its scenario has broken, for a case that may break any.
    broken_rule: Rule | None = None
    # The text of a scenario that has shown the failure in new processes, and of some that may.
    scenario: str | None = None
    drafts: tuple[str, ...] = ()
    # The pairs of a peer's state and a call that its scenarios met.
    pairs: frozenset[tuple[str, str]] = frozenset()
    # In an interop case, such as ["go as worker"]; empty if no side fails alone.
    at_fault: list[str] = field(default_factory=list)
    # The last events, and how many came before them.
    events: tuple[Event, ...] = ()
    earlier_events: int = 0
    log: str = ""
    rerun: str | None = None
    # Something that a pass tolerated, and that the user would want to know.
    note: str | None = None
    # Whether it failed in a process that had served earlier cases, and passed in a fresh one.
    is_only_when_reused: bool = False
    # Whether what was seen from outside may have an innocent explanation. It is then a warning.
    is_uncertain: bool = False
    # For a checker's finding or an unclean exit: the ids of cases that show it, and whether
    # their process had served earlier cases.
    met_in: tuple[str, ...] = ()
    needs_reuse: bool = False

    def exit_status(self, *, strict: bool) -> int:
        if self.outcome == "error":
            return 2
        if self.outcome in ("fail", "unsupported"):
            return int(strict or (self.rule.level == "must" and not self.is_uncertain))
        return int(self.outcome == "unexpected-pass")

    @property
    def rule(self) -> Rule:
        return self.broken_rule or self.case.rule

    @property
    def blamed_rule(self) -> Rule:
        """The rule that a failure is evidence against, which may be that of a set-up step."""
        return self.other_rule or self.rule

    @property
    def is_problem(self) -> bool:
        """Whether it raises the exit status, or at least earns a warning."""
        return self.exit_status(strict=True) > 0

    @property
    def is_of_own_rule(self) -> bool:
        return not (self.in_setup or self.other_rule)

    @property
    def was_ended_by_checker(self) -> bool:
        return self.other_rule == NO_CHECKER_REPORT.rule

    @property
    def setup_note(self) -> str | None:
        if self.is_of_own_rule:
            return None
        if self.was_ended_by_checker:
            return "a checker ended the process"
        return "a set-up step failed" + (f" on {self.other_rule.id}" if self.other_rule else "")

    @property
    def full_message(self) -> str:
        return ": ".join(filter(None, [self.setup_note, self.message]))

    @property
    def title(self) -> str:
        """What it shares with other results of the same cause."""
        if self.outcome == "unexpected-pass":
            return "the list of known failures is out of date"
        subject = "set-up" if self.in_setup else self.rule.id
        subject = self.other_rule.id if self.other_rule else subject
        return self.diagnosis or f"{subject}: {self.kind or self.outcome}"


@dataclass(frozen=True)
class ProblemGroup:
    """Problems that share a diagnosis or, without one, a trigger, or a rule and an outcome."""

    title: str
    results: list[CaseResult]
    gates: bool


@dataclass(frozen=True)
class Cell:
    """An interop pairing: a coordinator with one worker, or with all of them (`worker` None)."""

    coordinator: str
    worker: str | None
    results: list[CaseResult]

    @property
    def problems(self) -> list[CaseResult]:
        return [result for result in self.results if result.is_problem]

    @property
    def at_fault(self) -> list[str]:
        return sorted({side for result in self.problems for side in result.at_fault})


@dataclass
class Run:
    implementation: str
    # Of the suite that made this run.
    suite_version: str = ""
    platform: str = ""
    strict: bool = False
    seed: int = 0
    # Whether a process could serve more than one case.
    reused: bool = False
    # What each adapter said of itself, by implementation.
    greetings: dict[str, str] = field(default_factory=dict)
    # The `source` of each implementation that has one.
    sources: dict[str, dict[str, str]] = field(default_factory=dict)
    # The implementations of an interop run, and the reason for each that could not run.
    members: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    results: list[CaseResult] = field(default_factory=list)
    # The cases that exist, and those that the filters selected.
    total: int = 0
    selected: int = 0
    # Without an adapter: why each rule that has no result could not be judged, by its id.
    unjudged: dict[str, str] = field(default_factory=dict)
    capture: Capture | None = None
    # Remarks on the run as a whole.
    remarks: list[str] = field(default_factory=list)
    # Why there is no verdict: an interrupt, an adapter that cannot start, a bad file.
    error: str | None = None
    seconds: float = 0.0

    @property
    def has_evidence(self) -> bool:
        return any(result.outcome != "skipped" for result in self.results)

    @property
    def exit_status(self) -> int:
        if self.error or not self.has_evidence:
            return 2
        return max(result.exit_status(strict=self.strict) for result in self.results)

    @property
    def verdict(self) -> Verdict:
        return _VERDICTS[self.exit_status]

    @property
    def complete(self) -> bool:
        return not (self.error or self.unjudged) and len(self.results) == self.total

    @property
    def notes(self) -> dict[str, list[CaseResult]]:
        noted: dict[str, list[CaseResult]] = {}
        for result in self.results:
            if result.note:
                noted.setdefault(result.note, []).append(result)
        return noted

    def leave_unjudged(self, reasons: Mapping[str, str], otherwise: str) -> None:
        """End a run whose cases depend on what it finds. The reasons are by rule id."""
        judged = {result.case.rule.id for result in self.results}
        self.unjudged = {it: reasons.get(it, otherwise) for it in RULES if it not in judged}
        self.total = self.selected = len(self.results)

    def gates(self, result: CaseResult) -> bool:
        return result.exit_status(strict=self.strict) > 0

    def causes(self) -> list[ProblemGroup]:
        """Failures, then a stale list, then warnings; each kind in the order of the results."""

        def urgency(result: CaseResult) -> tuple[bool, bool]:
            return not self.gates(result), result.outcome == "unexpected-pass"

        groups: dict[str, list[CaseResult]] = {}
        for result in sorted(self.results, key=urgency):
            if result.is_problem:
                groups.setdefault(result.title, []).append(result)
        # A failure with no diagnosis belongs with an earlier one that has the same trigger.
        titles: dict[str, str] = {}
        for title, (first, *_) in list(groups.items()):
            earlier = titles.setdefault(first.trigger, title) if first.trigger else title
            if earlier != title and not first.diagnosis:
                groups[earlier] += groups.pop(title)
        return [ProblemGroup(title, its, self.gates(its[0])) for title, its in groups.items()]

    def cell(self, coordinator: str, worker: str | None) -> Cell:
        variant = f"{coordinator}+{worker}" if worker else f"{coordinator}+all"
        role = "pair" if worker else "mixed"
        results = [r for r in self.results if (r.case.role, r.case.variant) == (role, variant)]
        return Cell(coordinator, worker, results)


def failure_of(case: Case, violation: Violation) -> CaseResult:
    return CaseResult(
        case,
        "unsupported" if violation.kind == "unsupported" else "fail",
        message=str(violation),
        kind=violation.kind,
        expected=violation.expected,
        seen=violation.seen,
        diagnosis=violation.report.finding if violation.report else None,
        in_setup=violation.in_setup,
        other_rule=NO_CHECKER_REPORT.rule if violation.report else None,
        example=violation.example or violation.place,
        broken_rule=violation.rule if case.may_break_any_rule else None,
        scenario=violation.scenario,
        events=violation.events[-_SHOWN_EVENTS:],
        earlier_events=len(violation.events[:-_SHOWN_EVENTS]),
        log=violation.log,
    )
