"""From what the user asked for to a run that can start: files read, adapters built and greeted."""

import os
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from conformance.cases.registry import all_cases
from conformance.config.known_failures import read_globs, require_match
from conformance.config.options import DEFAULT_TIMEOUT
from conformance.config.scenario_files import read_scenarios
from conformance.config.settings import Settings
from conformance.implementations.builtin import prepare
from conformance.implementations.cache import Announce
from conformance.model.case import BOTH, Case
from conformance.model.ending import ProcessEnding
from conformance.model.errors import NoVerdictError
from conformance.model.implementation import Implementation
from conformance.runner.delays import Delays, measure_delays
from conformance.runner.interop.pairings import interop_cases
from conformance.runner.preflight import preflight, require_start
from conformance.system.exits import BRIEF_PATIENCE, await_exits
from conformance.system.limits import require_descriptors, task_shortage

# Most cases have a world of at most this size.
_ORDINARY_WORLD = 8


@dataclass(frozen=True)
class Plan:
    settings: Settings
    # For a worker on another host, which makes its own builds.
    unbuilt: Settings
    greetings: dict[str, str]

    @property
    def sources(self) -> dict[str, dict[str, str]]:
        return {it.name: it.source for it in self.settings.implementations if it.source}


def timeout_for(implementations: Sequence[Implementation]) -> float:
    return max(it.timeout or DEFAULT_TIMEOUT for it in implementations)


def cases_of(settings: Settings) -> list[Case]:
    names = [it.name for it in settings.implementations]
    return interop_cases(names) if settings.interop else all_cases() + settings.file_cases


def require_use_of(rust_source: str | None, implementations: Sequence[Implementation]) -> None:
    """A run that ignored this source would pass without having judged it."""
    if rust_source and not any(member.name == "rust" for member in implementations):
        cause = f"nothing would judge {rust_source}: --rust-source applies only to the name rust"
        raise NoVerdictError(cause, "add that name, as in `run rust --rust-source PATH`")


def settings_from(
    options: Namespace, implementations: list[Implementation], names: list[str], command: list[str]
) -> Settings:
    """From the shared options, and the names or the command as they were typed."""
    require_use_of(options.rust_source, implementations)
    if getattr(options, "reuse", False):
        implementations = [replace(it, reuse=True) for it in implementations]
    return Settings(
        implementations,
        strict=options.strict,
        case_globs=options.case,
        timeout=options.timeout or timeout_for(implementations),
        seed=options.seed,
        thorough=options.thorough,
        rust_source=options.rust_source,
        typed_choice=[*names, "--config", str(options.config)] if options.config else names,
        typed_command=command,
    )


def with_scenarios(settings: Settings, paths: list[str], saved_to: str | None = None) -> Settings:
    """The files at these paths in place of the built-in cases, or else the configured ones too."""
    configured = settings.implementations[0].scenarios
    if configured and not (paths or os.path.lexists(configured)):
        if saved_to and Path(saved_to).resolve() == Path(configured).resolve():
            return settings
        hint = "create it, with a file such as .gitkeep, since git keeps no empty folder"
        raise NoVerdictError(f"the configured scenarios are missing: {configured}", hint)
    found = read_scenarios(paths or [*filter(None, [configured])], may_be_empty=not paths)
    return replace(settings, scenarios=found, typed_scenarios=paths)


def make_plan(wanted: Settings, known_failures: str | None, announce: Announce) -> Plan:
    """Flags override the configuration. Cheap checks come before builds."""
    cases = cases_of(wanted)
    for glob in wanted.case_globs:
        require_match(glob, wanted.file_cases if wanted.typed_scenarios else cases, "--case")
    if known_failures is None and not wanted.interop:
        known_failures = wanted.implementations[0].known_failures
    globs = read_globs(known_failures, cases) if known_failures else []
    require_descriptors(_ORDINARY_WORLD)
    if limit := task_shortage():
        raise NoVerdictError(limit, "raise it: a run needs a few hundred")
    built = [prepare(it, wanted.rust_source, announce) for it in wanted.implementations]
    endings: list[ProcessEnding] = []
    greet = require_start if wanted.debug else partial(preflight, on_bad_end=endings.append)
    greetings = {it.name: greet(it, wanted.timeout) for it in built}
    sleeps: Delays = {}
    computes: Delays = {}
    if len(built) == 1 and not (wanted.interop or wanted.debug):
        sleeps, computes = measure_delays(built[0], wanted.timeout, endings.append)
    await_exits()

    def informed(member: Implementation) -> Implementation:
        patience = exit_patience([it for it in endings if it.implementation == member.name])
        return replace(member, sleeps=sleeps, computes=computes, exit_patience=patience)

    listed = replace(wanted, known_failures=globs, known_failures_file=known_failures or "")
    return Plan(
        replace(listed, implementations=list(map(informed, built))),
        replace(listed, implementations=list(map(informed, wanted.implementations))),
        greetings,
    )


def exit_patience(first_endings: Sequence[ProcessEnding]) -> float | None:
    """If an adapter lingers whatever it has done, a run need not wait long for its exits."""
    lingered = {it.origin: it for it in first_endings if it.is_unclean and it.status is None}
    if "hello" not in lingered and not lingered.keys() >= set(BOTH):
        return None
    return 0 if all(it.was_spinning for it in lingered.values()) else BRIEF_PATIENCE
