"""From what the user asked for to a run that can start: files read, adapters built and greeted."""

from argparse import ArgumentTypeError
from collections.abc import Sequence
from dataclasses import dataclass, replace

from conformance.cases.registry import Case
from conformance.implementations.builtin import prepare
from conformance.implementations.cache import Announce
from conformance.model.implementation import Implementation
from conformance.runner.known_failures import read_globs, require_match
from conformance.runner.preflight import preflight
from conformance.runner.settings import DEFAULT_TIMEOUT, Settings

_LONGEST_TIMEOUT = 86_400


@dataclass(frozen=True)
class Plan:
    settings: Settings
    unbuilt: Settings
    greetings: dict[str, str]


def positive_seconds(text: str) -> float:
    try:
        if 0 < float(text) <= _LONGEST_TIMEOUT:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a number of seconds from above 0 to a day")


def timeout_for(implementations: Sequence[Implementation]) -> float:
    return max(it.timeout or DEFAULT_TIMEOUT for it in implementations)


def make_plan(
    wanted: Settings,
    cases: Sequence[Case],
    known_failures: str | None,
    timeout: float | None,
    announce: Announce,
) -> Plan:
    """Flags override the configuration. Cheap checks come before builds."""
    for glob in wanted.case_globs:
        require_match(glob, cases, "--case")
    if known_failures is None and not wanted.interop:
        known_failures = wanted.implementations[0].known_failures
    unbuilt = replace(
        wanted,
        known_failures=read_globs(known_failures, cases) if known_failures else [],
        timeout=timeout or timeout_for(wanted.implementations),
    )
    built = [prepare(it, wanted.rust_source, announce) for it in wanted.implementations]
    greetings = {it.name: preflight(it, unbuilt.timeout) for it in built}
    return Plan(replace(unbuilt, implementations=built), unbuilt, greetings)
