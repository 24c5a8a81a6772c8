"""Prepares a run: reads the user's files, builds the adapters and checks that they start."""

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
    # A worker on another host gets these settings instead, and builds the adapters itself.
    unbuilt: Settings
    # This maps each implementation to the name that its adapter gave in reply to `hello`.
    greetings: dict[str, str]

    @property
    def sources(self) -> dict[str, dict[str, str]]:
        return {port.name: port.source for port in self.settings.implementations if port.source}


def timeout_for(implementations: Sequence[Implementation]) -> float:
    return max(port.timeout or DEFAULT_TIMEOUT for port in implementations)


def cases_of(settings: Settings) -> list[Case]:
    names = [port.name for port in settings.implementations]
    return interop_cases(names) if settings.interop else all_cases() + settings.file_cases


def selected_cases(settings: Settings) -> list[Case]:
    return [case for case in cases_of(settings) if settings.selects(case)]


def require_use_of(rust_source: str | None, implementations: Sequence[Implementation]) -> None:
    """Refuse `--rust-source` without `rust`, as the run would pass without testing the source."""
    if rust_source and not any(member.name == "rust" for member in implementations):
        cause = f"{rust_source} would not be tested: --rust-source applies only to the name rust"
        raise NoVerdictError(cause, "add that name, as in `run rust --rust-source PATH`")


def settings_from(
    options: Namespace, implementations: list[Implementation], names: list[str], command: list[str]
) -> Settings:
    """Make settings from the shared options. `names` and `command` are as the user typed them."""
    require_use_of(options.rust_source, implementations)
    if getattr(options, "reuse", False):
        implementations = [replace(port, reuse=True) for port in implementations]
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
    """Add the scenario files to the settings.

    The files at `paths` replace the built-in cases. With no paths, the configured files run beside
    the built-in cases. The configured folder may be missing only if failures are `saved_to` it.
    """
    configured = settings.implementations[0].scenarios
    if configured and not (paths or os.path.lexists(configured)):
        if saved_to and Path(saved_to).resolve() == Path(configured).resolve():
            return settings
        hint = "create it, with a file such as .gitkeep, since git keeps no empty folder"
        raise NoVerdictError(f"the configured scenarios are missing: {configured}", hint)
    found = read_scenarios(paths or [*filter(None, [configured])], may_be_empty=not paths)
    return replace(settings, scenarios=found, typed_scenarios=paths)


def make_plan(wanted: Settings, known_failures: str | None, announce: Announce) -> Plan:
    """Check the settings, and then build, greet and time the adapters.

    `known_failures` is a file's name, "" for no list, or None for the configured list.
    """
    cases = cases_of(wanted)
    for glob in wanted.case_globs:
        if wanted.typed_scenarios:
            require_match(glob, wanted.file_cases, "--case, among the files of --scenario")
        else:
            require_match(glob, cases, "--case")
    if known_failures is None and not wanted.interop:
        known_failures = wanted.implementations[0].known_failures
    globs = read_globs(known_failures, cases) if known_failures else []
    require_descriptors(_ORDINARY_WORLD)
    if limit := task_shortage():
        raise NoVerdictError(limit, "raise it: a run needs a few hundred processes and threads")
    built = [prepare(port, wanted.rust_source, announce) for port in wanted.implementations]
    endings: list[ProcessEnding] = []
    greet = require_start if wanted.debug else partial(preflight, on_bad_end=endings.append)
    greetings = {port.name: greet(port, wanted.timeout) for port in built}
    sleeps: Delays = {}
    computes: Delays = {}
    if len(built) == 1 and not (wanted.interop or wanted.debug):
        sleeps, computes = measure_delays(built[0], wanted.timeout, endings.append)
    await_exits()

    def with_measurements(member: Implementation) -> Implementation:
        patience = exit_patience(
            [ending for ending in endings if ending.implementation == member.name]
        )
        return replace(member, sleeps=sleeps, computes=computes, exit_patience=patience)

    listed = replace(wanted, known_failures=globs, known_failures_file=known_failures or "")
    return Plan(
        replace(listed, implementations=list(map(with_measurements, built))),
        replace(listed, implementations=list(map(with_measurements, wanted.implementations))),
        greetings,
    )


def exit_patience(first_endings: Sequence[ProcessEnding]) -> float | None:
    """Return a shorter wait for exits if the adapter seems never to exit, and otherwise None.

    The sign is that it had to be killed after a mere `hello`, or after plain calls in both roles.
    """
    lingered = {
        ending.origin: ending
        for ending in first_endings
        if ending.is_unclean and ending.status is None
    }
    if "hello" not in lingered and not lingered.keys() >= set(BOTH):
        return None
    return 0 if all(ending.was_spinning for ending in lingered.values()) else BRIEF_PATIENCE
