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
    checker: str
    # Such as "heap-buffer-overflow".
    kind: str
    # Such as "at transport.c:36", or "in read_frame" if the build has no line numbers.
    place: str
    # The report's first lines.
    text: str
    # True if it only tells of a death that a refused allocation can cause without a checker too.
    is_abort: bool = False
    # True if the process never goes on after it.
    is_fatal: bool = False

    @property
    def finding(self) -> str:
        """What reports of the same bug have in common."""
        return f"{self.kind} {self.place}".rstrip()

    def explains_exit(self, status: int | None) -> bool:
        """A checker that usually goes on can be told to halt, and exits with its own status."""
        halting_status = 1 if self.checker == "UndefinedBehaviorSanitizer" else 66
        return self.is_fatal or status == halting_status

    @property
    def case(self) -> Case:
        """Each finding has its own id, so that listing one as a known failure hides no other."""
        variant = re.sub(r"\W+", "-", self.finding.lower()).strip("-")
        return Case(NO_CHECKER_REPORT.rule, FINDING_ROLE, variant)


@dataclass(frozen=True)
class ProcessEnding:
    implementation: str
    # Such as "rank 0".
    lane: str
    # None if it did not exit, and was killed.
    status: int | None
    # True if it had no call and no transport when its input ended, and got time to exit.
    was_due_to_exit: bool
    reports: tuple[CheckerReport, ...]
    log: str
    was_reused: bool = False
    # True if it was still computing when it was killed.
    was_spinning: bool = False
    # What it served last: the id of a case or a test, or a soak's episode.
    origin: str = ""
    # The command that repeats its origin, if that is no case.
    rerun: str = ""

    @property
    def is_unclean(self) -> bool:
        """A checker that has reported chooses the exit status, which is then no second fault."""
        return self.was_due_to_exit and self.status != 0 and not (self.status and self.reports)
