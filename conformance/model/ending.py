"""How a process ended, and what checkers reported during its life.

A checker is a tool that watches a program from inside: a sanitizer, a race detector or valgrind.
"""

import re
from dataclasses import dataclass

from conformance.model.case import Case
from conformance.spec.rules import RULES

# These two cases judge every process of a run, so their outcomes are settled last.
NO_CHECKER_REPORT = Case(RULES["process.no-checker-report"], "world", "every-process")
CLEAN_EXIT = Case(RULES["process.clean-exit"], "world", "every-process")
WHOLE_RUN_CASES = (NO_CHECKER_REPORT, CLEAN_EXIT)

FINDING_ROLE = "finding"
FINDING_PREFIX = f"{NO_CHECKER_REPORT.rule.id}/{FINDING_ROLE}/"
LEAK, RACE = "memory leak", "data race"


@dataclass(frozen=True)
class CheckerReport:
    """One fault that a checker printed to a process's log."""

    checker: str
    # An example is "heap-buffer-overflow".
    kind: str
    # Examples are "at transport.c:36" and, for a build with no line numbers, "in read_frame".
    place: str
    # Only the report's first lines are kept.
    text: str
    # True for a crash that a refused allocation could also cause in a build with no checker.
    is_abort: bool = False
    # True if the process always dies after this report.
    is_fatal: bool = False

    @property
    def finding(self) -> str:
        """The kind and the place, which identify a bug across all its reports."""
        return f"{self.kind} {self.place}".rstrip()

    def explains_exit(self, status: int | None) -> bool:
        """True if this report accounts for the process's exit with `status`.

        A checker that normally continues can be told to halt, and then exits with its own status.
        """
        halting_status = 1 if self.checker == "UndefinedBehaviorSanitizer" else 66
        return self.is_fatal or status == halting_status

    @property
    def case(self) -> Case:
        """A case for this finding alone, so that listing it as a known failure hides no other."""
        variant = re.sub(r"\W+", "-", self.finding.lower()).strip("-")
        return Case(NO_CHECKER_REPORT.rule, FINDING_ROLE, variant)


@dataclass(frozen=True)
class ProcessEnding:
    implementation: str
    # The lane names the process in a transcript, such as "rank 0".
    lane: str
    # The status is None if the suite had to kill the process.
    status: int | None
    # True if the process had no call and no transport when its input ended, and got time to exit.
    was_due_to_exit: bool
    reports: tuple[CheckerReport, ...]
    log: str
    was_reused: bool = False
    # True if the process was still computing when it was killed.
    was_spinning: bool = False
    # The origin names the process's last job: a case's or a test's id, or a soak's episode.
    origin: str = ""
    # This command repeats the origin, if the origin is not a case.
    rerun: str = ""

    @property
    def is_unclean(self) -> bool:
        """True if the process was due to exit with status 0, and did not.

        A checker that has reported a fault sets the status itself, so that is not a second fault.
        """
        return self.was_due_to_exit and self.status != 0 and not (self.status and self.reports)
