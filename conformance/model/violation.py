"""What the harness raises when an implementation does not do what a case expects."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

Kind = Literal["wrong", "error", "crash", "hang", "unsupported", "malformed"]


class Violation(Exception):  # noqa: N818 - the domain's word, and no error of ours
    """One observation that breaks a rule.

    A `diagnosis` follows from the evidence alone. A `suspicion` follows from what the case was
    trying, and becomes the diagnosis only if the implementation shows no more basic fault.
    """

    def __init__(self, kind: Kind, expected: str, seen: str, diagnosis: str | None = None) -> None:
        super().__init__(f"expected {expected}, but {seen}")
        self.kind = kind
        self.expected = expected
        self.seen = seen
        self.diagnosis = diagnosis
        self.suspicion: str | None = None
        self.example: str | None = None
        self.at_fault: list[str] = []
        self.transcript: list[str] = []
        self.log = ""
        self.scripted: frozenset[str] = frozenset()


class WrongValues(Violation):
    """An array or a frame came, with other elements than were due."""

    def __init__(self, expected: str, seen: str, diagnosis: str | None) -> None:
        super().__init__("wrong", expected, seen, diagnosis)


class CannotRunHere(Exception):  # noqa: N818 - a skip, not an error
    """This host lacks something that the case needs."""


@contextmanager
def suspecting(cause: str, *kinds: Kind) -> Iterator[None]:
    """Name the likely cause of a violation, of these kinds or any, inside the block."""
    try:
        yield
    except Violation as violation:
        fits = violation.kind in kinds if kinds else violation.kind in ("wrong", "error", "hang")
        if fits and violation.suspicion is None:
            violation.suspicion = cause
        raise
