"""The search for the shortest episode that still shows a failure."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from conformance.tools.soak.findings import Finding
from conformance.tools.soak.schedule import Episode, Route, Step


def shrink(finding: Finding, play: Callable[[Episode], Finding | None], seconds: float) -> Finding:
    """Take one simplification after another, until none fails alike or the time is up."""
    deadline = time.monotonic() + seconds
    while True:
        for episode in _simpler(finding.episode):
            if time.monotonic() > deadline:
                return finding
            if (found := play(episode)) and found.is_like(finding):
                finding = found
                break
        else:
            return finding


def _simpler(episode: Episode) -> Iterator[Episode]:
    """The boldest first."""
    steps = episode.steps

    def with_step(index: int, step: Step) -> Episode:
        return replace(episode, steps=(*steps[:index], step, *steps[index + 1 :]))

    if any(step.faults for step in steps):
        yield episode.without(lambda fault: True)
    count = len(steps) - 1
    while count:
        for start in reversed(range(1, len(steps), count)):
            yield replace(episode, steps=steps[:start] + steps[start + count :])
        count //= 2
    for worker in range(len(episode.members) - 1, 0, -1):
        yield _without_worker(episode, worker)
    for index, step in enumerate(steps):
        for n in range(len(step.faults)):
            yield with_step(index, replace(step, faults=step.faults[:n] + step.faults[n + 1 :]))
    for index, step in enumerate(steps):
        for length in dict.fromkeys([1, step.length // 16, step.length // 2]):
            if 0 < length < step.length:
                yield with_step(index, _with_length(step, length))


def _with_length(step: Step, length: int) -> Step:
    odd_length = length + 1 if step.odd_length > step.length else min(step.odd_length, length - 1)
    shorter = replace(step, length=length, odd_length=odd_length)
    faults = []
    for fault in step.faults:
        is_inside = fault.offset < step.message_bytes(fault.route)
        last = shorter.message_bytes(fault.route) - is_inside
        faults.append(replace(fault, offset=min(fault.offset, last)))
    return replace(shorter, faults=tuple(faults))


def _without_worker(episode: Episode, worker: int) -> Episode:
    def renumbered(route: Route) -> Route:
        return route[0] - (route[0] > worker), route[1]

    steps = []
    for step in episode.steps:
        if step.route[0] != worker:
            kept = [it for it in step.faults if it.route[0] != worker]
            faults = tuple(replace(it, route=renumbered(it.route)) for it in kept)
            steps.append(replace(step, route=renumbered(step.route), faults=faults))
    return Episode(episode.members[:worker] + episode.members[worker + 1 :], tuple(steps))
