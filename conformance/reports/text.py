"""Describes one case's result as lines of plain text."""

from conformance.model.results import CaseResult
from conformance.reports.escaping import printable
from conformance.reports.transcript import transcript


def rule_words(result: CaseResult) -> str:
    """Quote the rule that the result is blamed on. Say if the case's own rule went untested."""
    rule = result.blamed_rule
    if result.is_of_own_rule:
        return f"({rule.level}) {rule.text}"
    untested = f"{result.setup_note}, so {result.case.rule.id} was not tested"
    return f"{untested}\n({rule.level}) {rule.text}" if result.other_rule else untested


def describe(result: CaseResult) -> list[str]:
    """Return all the details of a result that did not pass, as labelled and escaped lines."""
    fields = {
        "case": result.case.id,
        "rule": rule_words(result),
        "diagnosis": result.diagnosis,
        "trigger": result.trigger,
        "at fault": ", ".join(result.at_fault),
        "outcome": None if result.expected else result.message,
        "example": result.example,
        "scenario": result.scenario and result.scenario.rstrip(),
        "expected": result.expected,
        "seen": result.seen and f"{result.seen} ({result.kind})",
        "transcript": "\n".join(transcript(result)),
        # The leading bar keeps a CI system from reading a log line as a command.
        "log": "\n".join(f"| {line}" for line in result.log.split("\n")) if result.log else None,
        "rerun": result.rerun,
    }
    return [
        f"{label if index == 0 else '':<11}{line}".rstrip()
        for label, text in fields.items()
        if text
        for index, line in enumerate(printable(text).split("\n"))
    ]
