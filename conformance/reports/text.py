"""A result as plain lines, and making an adapter's words safe to show."""

import unicodedata

from conformance.model.results import CaseResult

# Controls, format characters (which reorder text), surrogates, line separators, non-characters.
_UNSHOWN = {"Cc", "Cf", "Cs", "Cn", "Zl", "Zp"}


def printable(text: str) -> str:
    """The text with everything that a terminal or a parser would act on written as an escape."""
    if text.isascii() and text.isprintable():
        return text
    return "".join(
        ascii(char)[1:-1] if char != "\n" and unicodedata.category(char) in _UNSHOWN else char
        for char in text
    )


def describe(result: CaseResult) -> list[str]:
    """All that is known of a result that is not a pass, as printable lines."""
    rule = result.case.rule
    fields = {
        "case": result.case.id,
        "rule": f"({rule.level}) {rule.text}",
        "diagnosis": result.diagnosis,
        "at fault": ", ".join(result.at_fault),
        "outcome": None if result.expected else result.message,
        "example": result.example,
        "expected": result.expected,
        "seen": result.seen and f"{result.seen} ({result.kind})",
        "transcript": "\n".join(result.transcript),
        # The bar keeps a log line from posing as a command to a CI system.
        "log": "\n".join(f"| {line}" for line in result.log.split("\n")) if result.log else None,
        "rerun": result.rerun,
    }
    return [
        f"{label if index == 0 else '':<11}{line}".rstrip()
        for label, text in fields.items()
        if text
        for index, line in enumerate(printable(text).split("\n"))
    ]
