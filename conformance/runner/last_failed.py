"""The cases that did not pass when they last ran. They are kept in the cache, for `--lf`."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass, replace

from conformance.config.settings import Settings
from conformance.implementations.cache import Announce, cache_folder
from conformance.model.results import CaseResult
from conformance.reports.summary import count_of_cases
from conformance.runner.planning import cases_of


@dataclass(frozen=True)
class _Failure:
    """With what a case may need to fail again."""

    case: str
    seed: int
    thorough: bool
    needs_reuse: bool


class LastFailed:
    """Of one implementation, or of one matrix. Losing this state costs only time."""

    def __init__(self, settings: Settings) -> None:
        members = [(it.name, it.folder, it.rust_source) for it in settings.implementations]
        subject = json.dumps([settings.interop, settings.rust_source, sorted(members)])
        name = hashlib.sha256(subject.encode()).hexdigest()[:16]
        self._path = cache_folder() / "last-failed" / f"{name}.json"

    def narrow(self, settings: Settings, announce: Announce) -> Settings:
        """With nothing to rerun it changes nothing, so that no run passes by being empty."""
        selected = {case.id for case in cases_of(settings) if settings.selects(case)}
        failures = [it for it in self._read() if it.case in selected]
        case_ids = list(dict.fromkeys(it.case for it in failures))
        if not failures:
            announce("--lf: no failure is on record, so no case is left out")
            return settings
        is_reusing = any(it.reuse for it in settings.implementations)
        if is_reusing and any(it.needs_reuse for it in failures):
            # Alone it would pass, with nothing mended.
            announce("--lf: a case failed only in a reused process, so no case is left out")
            return settings
        announce(f"--lf: {count_of_cases(len(case_ids))} did not pass last time")
        return replace(
            settings,
            case_ids=case_ids,
            seed=settings.seed or failures[-1].seed,
            thorough=settings.thorough or any(it.thorough for it in failures),
        )

    def update(self, settings: Settings, results: list[CaseResult]) -> None:
        """A case that did not run stays on record."""
        ran = {it.case.id for it in results}
        failures = [it for it in self._read() if it.case not in ran]
        failures += [
            _Failure(case, settings.seed, settings.thorough, it.needs_reuse)
            for it in results
            if it.is_problem
            for case in it.met_in or [it.case.id]
        ]
        with suppress(OSError):
            if not failures:
                self._path.unlink(missing_ok=True)
                return
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft = self._path.with_suffix(f".{os.getpid()}")
            draft.write_text(json.dumps([vars(it) for it in failures]))
            draft.replace(self._path)

    def _read(self) -> list[_Failure]:
        try:
            return [_Failure(**it) for it in json.loads(self._path.read_bytes())]
        except (OSError, ValueError, TypeError):
            return []
