"""Running one case, and turning what happened into its result."""

import os
import time
import traceback
import zlib
from collections.abc import Callable
from dataclasses import replace

from conformance.cases.registry import BOTH, Case
from conformance.diagnosis.experiments import Experiments
from conformance.harness.generation import Search
from conformance.harness.world import World
from conformance.model.results import CaseResult
from conformance.model.violation import CannotRunHere, Violation, WrongValues
from conformance.runner.settings import Settings

# A case is called with whichever of `world` and `search` it asks for.
CaseBody = Callable[[World, Search], None]

_PORT_ATTEMPTS = 4
# In timeouts spent on hangs that raise the exit status. The verdict is in after the first.
_SPARING_AFTER = 4
_STOPPING_AFTER = 12


class Judge:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._implementation = settings.implementations[0]
        self._experiments = {
            role: Experiments(self._implementation, role, settings.timeout) for role in BOTH
        }
        self._timeouts_hung = 0.0
        self._hanging: set[tuple[str, str]] = set()

    def spares(self, case: Case) -> bool:
        """Whether to leave this case out, because hangs have taken too long already."""
        if self._settings.every_hang:
            return False
        if self._timeouts_hung >= _SPARING_AFTER and self._hang_group(case) in self._hanging:
            return True
        # Every cell of a matrix needs its verdict, whatever hangs in the others.
        return self._timeouts_hung >= _STOPPING_AFTER and not self._settings.interop

    def _hang_group(self, case: Case) -> tuple[str, str]:
        """What the cases that would hang for the same reason have in common."""
        return case.variant if self._settings.interop else case.rule.id, case.role

    def run(self, case: Case, body: CaseBody) -> CaseResult:
        is_listed = any(case.matches(glob) for glob in self._settings.known_failures)
        start = time.monotonic()
        try:
            self._run_on_a_port_of_our_own(case, body, shrink=not is_listed)
            result = CaseResult(case, "pass")
        except CannotRunHere as reason:
            result = CaseResult(case, "skipped", message=str(reason))
        except Violation as violation:
            result = self._failure(case, violation)
        except Exception as error:
            message = f"the suite itself failed: {error!r}"
            result = CaseResult(case, "error", message=message, log=traceback.format_exc())
        result = replace(result, seconds=time.monotonic() - start)
        if is_listed and result.outcome == "pass":
            message = "it is listed as a known failure, but passed: take it off the list"
            result = replace(result, outcome="unexpected-pass", message=message)
        elif is_listed and result.outcome in ("fail", "unsupported"):
            result = replace(result, outcome="known-failure")
        if result.outcome != "pass":
            result = replace(result, rerun=self._settings.rerun_command(case))
        if result.kind == "hang" and result.exit_status(strict=self._settings.strict):
            self._timeouts_hung += result.seconds / self._settings.timeout
            self._hanging.add(self._hang_group(case))
        return result

    def _run_on_a_port_of_our_own(self, case: Case, body: CaseBody, *, shrink: bool) -> None:
        seed = self._settings.seed << 32 | zlib.crc32(os.fsencode(case.id))
        for _ in range(_PORT_ATTEMPTS):
            world = World(self._implementation, case.role, self._settings.timeout)
            try:
                with world:
                    body(
                        world, Search(world, seed, thorough=self._settings.thorough, shrink=shrink)
                    )
                    world.finish()
            except (Violation, OSError):
                if not world.port_was_stolen:
                    raise
            else:
                return
        raise OSError(f"another program took the port {_PORT_ATTEMPTS} times in a row")

    def _failure(self, case: Case, violation: Violation) -> CaseResult:
        return CaseResult(
            case,
            "unsupported" if violation.kind == "unsupported" else "fail",
            message=str(violation),
            kind=violation.kind,
            expected=violation.expected,
            seen=violation.seen,
            diagnosis=self._diagnosis(case, violation),
            example=violation.example,
            at_fault=violation.at_fault,
            transcript=violation.transcript,
            log=violation.log,
        )

    def _diagnosis(self, case: Case, violation: Violation) -> str | None:
        if case.role in BOTH:
            return self._experiments[case.role].diagnose(violation)
        if self._settings.interop:
            return violation.diagnosis
        if isinstance(violation, WrongValues) and not violation.suspicion:
            return self._experiments["coordinator"].diagnose(violation)
        if (suspicion := violation.suspicion) and not violation.diagnosis:
            roles = self._experiments.values()
            return suspicion if all(role.upholds(suspicion) for role in roles) else None
        return violation.diagnosis
