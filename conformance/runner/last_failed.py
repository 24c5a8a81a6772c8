"""Records in the cache which cases did not pass when they last ran, for `--lf`."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass, replace

from conformance.config.settings import Settings
from conformance.implementations.cache import Announce, cache_folder
from conformance.model.results import CaseResult
from conformance.reports.summary import count_of_cases
from conformance.runner.planning import selected_cases


@dataclass(frozen=True)
class _Failure:
    """A failed case, with the settings that it may need in order to fail again."""

    case: str
    seed: int
    thorough: bool
    needs_reuse: bool


class LastFailed:
    """The record of one implementation, or of one set of implementations under `interop`.

    A lost record only makes `--lf` run more cases, so errors in reading or writing are ignored.
    """

    def __init__(self, settings: Settings) -> None:
        members = [(port.name, port.folder, port.rust_source) for port in settings.implementations]
        subject = json.dumps([settings.interop, settings.rust_source, sorted(members)])
        name = hashlib.sha256(subject.encode()).hexdigest()[:16]
        self._path = cache_folder() / "last-failed" / f"{name}.json"

    def narrow(self, settings: Settings, announce: Announce) -> Settings:
        """Select only the recorded failures. With none, keep all cases, so that no run is empty."""
        selected = {case.id for case in selected_cases(settings)}
        failures = [failure for failure in self._read() if failure.case in selected]
        case_ids = list(dict.fromkeys(failure.case for failure in failures))
        if not failures:
            announce("--lf: no failure is on record, so all selected cases run")
            return settings
        is_reusing = any(port.reuse for port in settings.implementations)
        if is_reusing and any(failure.needs_reuse for failure in failures):
            # Without the cases before it, that case would pass even if the bug is still there.
            announce("--lf: a case failed only in a reused process, so all selected cases run")
            return settings
        announce(f"--lf: {count_of_cases(len(case_ids))} did not pass last time")
        return replace(
            settings,
            case_ids=case_ids,
            seed=settings.seed or failures[-1].seed,
            thorough=settings.thorough or any(failure.thorough for failure in failures),
        )

    def update(self, settings: Settings, results: list[CaseResult]) -> None:
        """Record this run's failures, and keep the record of each case that did not run."""
        ran = {result.case.id for result in results}
        failures = [failure for failure in self._read() if failure.case not in ran]
        failures += [
            _Failure(case, settings.seed, settings.thorough, result.needs_reuse)
            for result in results
            if result.is_problem
            for case in result.met_in or [result.case.id]
        ]
        with suppress(OSError):
            if not failures:
                self._path.unlink(missing_ok=True)
                return
            self._path.parent.mkdir(parents=True, exist_ok=True)
            temporary = self._path.with_suffix(f".{os.getpid()}")
            temporary.write_text(json.dumps([vars(failure) for failure in failures]))
            temporary.replace(self._path)

    def _read(self) -> list[_Failure]:
        try:
            return [_Failure(**fields) for fields in json.loads(self._path.read_bytes())]
        except (OSError, ValueError, TypeError):
            return []
