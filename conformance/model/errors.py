"""Errors that leave a run or a case without a verdict, and a hint for misspelt names."""

from collections.abc import Iterable
from difflib import get_close_matches


class NoVerdictError(Exception):
    """The suite cannot judge: bad usage, a bad file, a missing toolchain or a broken adapter."""

    def __init__(self, cause: str, hint: str = "", output: str = "") -> None:
        super().__init__(cause, hint, output)
        self.cause = cause
        self.hint = hint
        self.output = output

    def __str__(self) -> str:
        lines = [self.cause, *(f"  | {line}" for line in self.output.splitlines())]
        if self.hint:
            lines.append(f"hint: {self.hint}")
        return "\n".join(lines)


class NotRepeatableError(Exception):
    """A generated example had another outcome when it was tried again."""


def did_you_mean(typed: str, known: Iterable[str], otherwise: str = "") -> str:
    """Return a hint with the known name nearest to `typed`, or `otherwise` if none is near."""
    nearest = get_close_matches(typed, sorted(set(known)), n=1)
    return f"did you mean {nearest[0]}?" if nearest else otherwise
