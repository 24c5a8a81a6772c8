"""A result as plain lines, and making an adapter's words safe to show."""

import re
import unicodedata

from conformance.model.results import CaseResult
from conformance.reports.transcript import transcript

# Controls, format characters (which reorder text), surrogates, line separators, non-characters.
_UNSHOWN = {"Cc", "Cf", "Cs", "Cn", "Zl", "Zp"}
# What a CI system obeys in a job's log. Each match ends with the character to escape.
_COMMAND = re.compile(
    # GitHub's ##[, Azure's ##vso[ and TeamCity's ##teamcity[, anywhere in a line.
    r"##(?=\w*\[)"
    # GitHub's ::name::, after any indentation.
    r"|^[^\S\n]*:(?=:.*::)"
    # The folds of GitLab and Travis.
    r"|(?:section_start|section_end|travis_fold|travis_time):"
    # Jenkins and GitLab publish the file that this names.
    r"|\[\[ATTACHMENT\|",
    re.MULTILINE,
)


def printable(text: str) -> str:
    """The text with all that a terminal, a parser or a CI system would act on as an escape."""
    if not (text.isascii() and text.isprintable()):
        text = "".join(
            ascii(char)[1:-1] if char != "\n" and unicodedata.category(char) in _UNSHOWN else char
            for char in text
        )
    return without_commands(text, "\\x{:02x}")


def say(text: str) -> None:
    print(printable(text), flush=True)


def without_commands(text: str, escape: str) -> str:
    """`escape` formats the code of one character of each command."""
    return _COMMAND.sub(lambda found: found[0][:-1] + escape.format(ord(found[0][-1])), text)


def rule_words(result: CaseResult) -> str:
    """The rule that a result is evidence against, which is not its own if a set-up step failed."""
    rule = result.other_rule or result.case.rule
    if result.is_of_own_rule:
        return f"({rule.level}) {rule.text}"
    untested = f"{result.setup_note}, so {result.case.rule.id} was not tested"
    return f"{untested}\n({rule.level}) {rule.text}" if result.other_rule else untested


def describe(result: CaseResult) -> list[str]:
    """All that is known of a result that is not a pass, as printable lines."""
    fields = {
        "case": result.case.id,
        "rule": rule_words(result),
        "diagnosis": result.diagnosis,
        "trigger": result.trigger,
        "at fault": ", ".join(result.at_fault),
        "outcome": None if result.expected else result.message,
        "example": result.example,
        "expected": result.expected,
        "seen": result.seen and f"{result.seen} ({result.kind})",
        "transcript": "\n".join(transcript(result)),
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
