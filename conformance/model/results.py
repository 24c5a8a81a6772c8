"""The results of a run, and the verdict that follows from them. No rendering."""

from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from conformance.cases.registry import Case
from conformance.spec.rules import RULES

Outcome = Literal[
    "pass", "known-failure", "skipped", "fail", "unsupported", "unexpected-pass", "error"
]
Verdict = Literal["pass", "fail", "error"]

_VERDICTS: tuple[Verdict, ...] = ("pass", "fail", "error")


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
    # The smallest failing input of a generated case.
    example: str | None = None
    # In an interop case, such as ["go as worker"]; empty if no side fails alone.
    at_fault: list[str] = field(default_factory=list)
    transcript: list[str] = field(default_factory=list)
    log: str = ""
    rerun: str | None = None

    def exit_status(self, *, strict: bool) -> int:
        if self.outcome == "error":
            return 2
        if self.outcome in ("fail", "unsupported"):
            return int(strict or self.case.rule.level == "must")
        return int(self.outcome == "unexpected-pass")

    @property
    def is_problem(self) -> bool:
        """Whether it raises the exit status, or at least earns a warning."""
        return self.exit_status(strict=True) > 0

    def to_plain(self) -> dict[str, Any]:
        """For the trip from an xdist worker."""
        return asdict(self) | {"case": [self.case.rule.id, self.case.role, self.case.variant]}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "CaseResult":
        rule_id, role, variant = plain["case"]
        return replace(cls(**plain), case=Case(RULES[rule_id], role, variant))


@dataclass(frozen=True)
class Cause:
    """Problems that share a diagnosis or, without one, a rule and an outcome."""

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
    strict: bool = False
    seed: int = 0
    # What each adapter said of itself, by implementation.
    greetings: dict[str, str] = field(default_factory=dict)
    # The implementations of an interop run, and the reason for each that could not run.
    members: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    results: list[CaseResult] = field(default_factory=list)
    # The cases that exist, and those that the filters selected.
    total: int = 0
    selected: int = 0
    # Why there is no verdict: an interrupt, an adapter that cannot start, a bad file.
    error: str | None = None
    seconds: float = 0.0

    @property
    def exit_status(self) -> int:
        if self.error or not self.results:
            return 2
        return max(result.exit_status(strict=self.strict) for result in self.results)

    @property
    def verdict(self) -> Verdict:
        return _VERDICTS[self.exit_status]

    @property
    def complete(self) -> bool:
        return not self.error and len(self.results) == self.total

    @property
    def counts(self) -> Counter[Outcome]:
        return Counter(result.outcome for result in self.results)

    def gates(self, result: CaseResult) -> bool:
        return result.exit_status(strict=self.strict) > 0

    def causes(self) -> list[Cause]:
        """Those that raise the exit status first, and among them those with a diagnosis."""
        groups: dict[str, list[CaseResult]] = {}
        for result in sorted(self.results, key=lambda result: not self.gates(result)):
            if result.is_problem:
                title = (
                    result.diagnosis or f"{result.case.rule.id}: {result.kind or result.outcome}"
                )
                groups.setdefault(title, []).append(result)
        causes = [
            Cause(title, results, self.gates(results[0])) for title, results in groups.items()
        ]
        return sorted(causes, key=lambda cause: (not cause.gates, not cause.results[0].diagnosis))

    def cell(self, coordinator: str, worker: str | None) -> Cell:
        variant = f"{coordinator}+{worker}" if worker else f"{coordinator}+all"
        role = "pair" if worker else "mixed"
        results = [r for r in self.results if (r.case.role, r.case.variant) == (role, variant)]
        return Cell(coordinator, worker, results)
