"""Builds a case's world from the run's settings: process reuse, live logs and debugging."""

import os
import select
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from conformance.cases.registry import has_memory_limit, needs_fresh_process
from conformance.config.settings import Settings
from conformance.harness.world import World
from conformance.model.case import Case
from conformance.model.ending import ProcessEnding
from conformance.reports.escaping import printable
from conformance.system.spares import Spares

# These are raw descriptors, because pytest has redirected `sys.stdin` and `sys.stderr`.
_STDIN, _STDERR = 0, 2


def world_for(
    case: Case,
    settings: Settings,
    spares: Spares | None,
    on_bad_end: Callable[[ProcessEnding], None],
) -> World:
    world = World(
        settings.implementations[0], case.role, settings.timeout, thorough=settings.thorough
    )
    world.on_bad_end = lambda ending: on_bad_end(replace(ending, origin=case.id))
    # A known failure starts in a fresh process. In a reused one, it would fail and then run again.
    if not (settings.is_known_failure(case) or needs_fresh_process(case)):
        world.pool.spares = spares
        world.pool.limits_memory = has_memory_limit(case)
    if settings.shows_log:
        world.on_log = lambda lane, line: show_log(f"{case.id} {lane}", line)
    if settings.debug:
        world.loop.has_deadlines = False
        world.on_greeted = partial(_await_debugger, world)
    return world


def show_log(source: str, line: str) -> None:
    _say(f"{source} | {line}")


def _await_debugger(world: World, lane: str, processes: str) -> None:
    """Name the adapter's processes, and wait for Enter or for the end of standard input."""
    _say(f"{lane} is process {processes}: attach a debugger, then press Enter")
    typed: list[bytes] = []

    def has_pressed_enter() -> bool:
        # Read one byte at a time, to leave the next line for the next adapter's prompt.
        while typed[-1:] not in ([b""], [b"\n"]):
            if not select.select([_STDIN], [], [], 0)[0]:
                return False
            typed.append(os.read(_STDIN, 1))
        return True

    world.loop.wait(has_pressed_enter)


def _say(line: str) -> None:
    # Write the line in one call, so that lines from several processes do not mix.
    with suppress(OSError):
        os.write(_STDERR, f"{printable(line)}\n".encode())
