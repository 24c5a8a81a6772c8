"""The results of a run, and the verdict that follows from them. `reports` renders them."""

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
    """The outcome of one case, with its evidence.

    Any text here may come from an adapter, so a report must escape it.
    """

    case: Case
    outcome: Outcome
    seconds: float = 0.0
    # The message is set unless the outcome is a pass.
    message: str | None = None
    # The kind of failure is wrong, error, crash, hang, unsupported or malformed.
    kind: str | None = None
    expected: str | None = None
    seen: str | None = None
    diagnosis: str | None = None
    # The trigger is the number that the failure depends on, such as "from round 256".
    trigger: str | None = None
    # True if the case failed in a step that is marked as set-up.
    in_setup: bool = False
    # This is the rule that the failure breaks, if that is not the case's own.
    other_rule: Rule | None = None
    # This is a generated case's smallest failing input, or the place in a user's scenario file.
    example: str | None = None
    # For a case that may break any rule, this is the rule that its scenario broke.
    broken_rule: Rule | None = None
    # `scenario` is the text of a scenario that reproduced the failure in new processes. `drafts`
    # are the texts of scenarios that may reproduce it.
    scenario: str | None = None
    drafts: tuple[str, ...] = ()
    # The case's scenarios covered these pairs of a peer's state and a call.
    pairs: frozenset[tuple[str, str]] = frozenset()
    # In interop, these sides fail even among correct ports, such as ["go as worker"].
    at_fault: list[str] = field(default_factory=list)
    # Only the last events are kept. `earlier_events` counts those before them.
    events: tuple[Event, ...] = ()
    earlier_events: int = 0
    log: str = ""
    rerun: str | None = None
    # A note tells the user of something that a passing case tolerated.
    note: str | None = None
    # True if the case failed in a process that had served earlier cases, and passed in a new one.
    is_only_when_reused: bool = False
    # True if `probe` or `decode` cannot rule out an innocent explanation. A failure is then only a
    # warning.
    is_uncertain: bool = False
    # For a checker's finding or an unclean exit, these are the ids of the cases that showed it.
    met_in: tuple[str, ...] = ()
    # True if the failure was seen in a reused process, so that a rerun may need `--reuse`.
    needs_reuse: bool = False

    def exit_status(self, *, strict: bool) -> int:
        if self.outcome == "error":
            return 2
        if self.outcome in ("fail", "unsupported"):
            is_decisive = self.rule.level == "must" and not self.is_uncertain
            return 1 if strict or is_decisive else 0
        return 1 if self.outcome == "unexpected-pass" else 0

    @property
    def rule(self) -> Rule:
        return self.broken_rule or self.case.rule

    @property
    def blamed_rule(self) -> Rule:
        """The rule that a failure is evidence against, which may be that of a set-up step."""
        return self.other_rule or self.rule

    @property
    def is_problem(self) -> bool:
        """True if this result raises the exit status, or at least earns a warning."""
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
        """The heading under which reports group the results that have the same cause."""
        if self.outcome == "unexpected-pass":
            return "the list of known failures is out of date"
        subject = "set-up" if self.in_setup else self.rule.id
        subject = self.other_rule.id if self.other_rule else subject
        return self.diagnosis or f"{subject}: {self.kind or self.outcome}"


@dataclass(frozen=True)
class ProblemGroup:
    """Failed results that seem to have one cause. `Run.causes` makes the groups."""

    title: str
    results: list[CaseResult]
    # True if the group fails the run, and false if it is only a warning.
    gates: bool


@dataclass(frozen=True)
class Cell:
    """A cell of the interop matrix. A `worker` of None stands for a world of all the members."""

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
    """Everything that the reports need to know about one run."""

    implementation: str
    # The version and the platform are those of the suite, not of the port.
    suite_version: str = ""
    platform: str = ""
    strict: bool = False
    seed: int = 0
    # True if a process could serve more than one case.
    reused: bool = False
    # This maps each implementation's name to its adapter's greeting.
    greetings: dict[str, str] = field(default_factory=dict)
    # This maps an implementation's name to its `Implementation.source`, if it has one.
    sources: dict[str, dict[str, str]] = field(default_factory=dict)
    # `members` are the implementations of an interop run. `left_out` gives the reason for each
    # implementation that could not run.
    members: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    results: list[CaseResult] = field(default_factory=list)
    # `total` counts the cases that exist, and `selected` those that the filters chose.
    total: int = 0
    selected: int = 0
    # In a run with no adapter, this maps the id of each rule that has no result to the reason.
    unjudged: dict[str, str] = field(default_factory=dict)
    capture: Capture | None = None
    # Remarks concern the run as a whole.
    remarks: list[str] = field(default_factory=list)
    # This says why there is no verdict, such as an interrupt or an adapter that cannot start.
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
        """Record why each rule without a result was not judged, and set the totals.

        This ends a run whose cases are not known in advance. `reasons` is keyed by rule id, and
        `otherwise` is the default.
        """
        judged = {result.case.rule.id for result in self.results}
        self.unjudged = {
            rule_id: reasons.get(rule_id, otherwise) for rule_id in RULES if rule_id not in judged
        }
        self.total = self.selected = len(self.results)

    def gates(self, result: CaseResult) -> bool:
        """True if the result makes this run fail."""
        return result.exit_status(strict=self.strict) > 0

    def causes(self) -> list[ProblemGroup]:
        """Group the problems by cause: failures first, then unexpected passes, then warnings.

        Within each of the three, groups keep the order of the results.
        """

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
        return [
            ProblemGroup(title, results, self.gates(results[0]))
            for title, results in groups.items()
        ]

    def cell(self, coordinator: str, worker: str | None) -> Cell:
        variant = f"{coordinator}+{worker}" if worker else f"{coordinator}+all"
        role = "pair" if worker else "mixed"
        results = [
            result
            for result in self.results
            if (result.case.role, result.case.variant) == (role, variant)
        ]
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
