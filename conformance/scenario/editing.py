"""Making an edited scenario legal again, and short to read."""

from collections.abc import Callable
from dataclasses import replace

from conformance.scenario.model import DeadlockError, IllegalStepError, Model
from conformance.scenario.parsing import DEEPEST_REPEAT, ScenarioError
from conformance.scenario.steps import Call, NewWorld, RankStep, Repeat, Scenario, Step

_MOST_REPAIRS = 12
_LONGEST_TURN = 6


def rewritten(scenario: Scenario, change: Callable[[Step], Step | None]) -> Scenario:
    """With each step changed, or left out for None. A repeat is changed after its steps."""
    steps: list[Step] = []
    for step in scenario:
        if isinstance(step, Repeat):
            inner = rewritten(step.steps, change)
            changed = change(step)
            if not (inner and isinstance(changed, Repeat)):
                continue
            steps += inner if changed.times == 1 else [replace(changed, steps=inner)]
        elif changed := change(step):
            steps.append(changed)
    return tuple(steps)


def repaired(scenario: Scenario) -> Scenario | None:
    """Without the steps that the model refuses, and with the writes that its calls wait for."""
    for _ in range(_MOST_REPAIRS):
        model, place = Model(), 0
        try:
            for step in scenario:
                for move in model.moves_of(step):
                    model.apply(*move)
                place += 1
            for move in model.moves(()):
                model.apply(*move)
        except IllegalStepError as error:
            if isinstance(error.step, NewWorld):
                return None
            scenario = _without(scenario, error.step)
        except DeadlockError as error:
            if not error.debts:
                return None
            scenario = (*scenario[:place], *error.debts, *scenario[place:])
        except ScenarioError:
            return None
        else:
            return scenario or None
    return None


def _without(scenario: Scenario, unwanted: Step) -> Scenario:
    return rewritten(scenario, lambda step: None if step is unwanted else step)


def unrolled(scenario: Scenario) -> Scenario:
    steps: list[Step] = []
    for step in scenario:
        steps += unrolled(step.steps) * step.times if isinstance(step, Repeat) else [step]
    return tuple(steps)


def compact(scenario: Scenario) -> Scenario:
    """The same steps in fewer lines, with ranges and repeats."""
    merged: list[Step] = []
    for step in scenario:
        if isinstance(step, Repeat):
            turn = compact(step.steps)
            is_uniform = len(set(turn)) == 1
            step = (
                Repeat(step.times * len(turn), turn[:1]) if is_uniform else Repeat(step.times, turn)
            )
        if merged and (both := _merged(merged[-1], step)):
            merged[-1] = both
        else:
            merged.append(step)
    steps: list[Step] = []
    while len(steps) < len(merged):
        start = len(steps)
        period, times = _longest_run(merged, start)
        turn = tuple(merged[start : start + period])
        # A repeat takes two lines of its own.
        if period * (times - 1) > 2 and _depth(turn) < DEEPEST_REPEAT:
            merged[start : start + period * times] = [Repeat(times, turn)]
        steps.append(merged[start])
    return tuple(steps)


def _merged(first: Step, second: Step) -> Step | None:
    if isinstance(first, Repeat) or isinstance(second, Repeat):
        one, other = (it if isinstance(it, Repeat) else Repeat(1, (it,)) for it in (first, second))
        return Repeat(one.times + other.times, one.steps) if one.steps == other.steps else None
    if not (isinstance(first, RankStep) and isinstance(second, RankStep)):
        return None
    if isinstance(first, Call) and isinstance(second, Call) and first.peers and second.peers:
        peers = _joined(first.peers, second.peers) if len(first.ranks) == 1 else None
        if peers and replace(first, peers=second.peers) == second:
            return replace(first, peers=peers)
    ranks = _joined(first.ranks, second.ranks)
    return (
        replace(first, ranks=ranks)
        if ranks and replace(first, ranks=second.ranks) == second
        else None
    )


def _joined(first: range, second: range) -> range | None:
    way = second[0] - first[-1]
    both = range(first[0], second[-1] + way, way) if way in (1, -1) else None
    return both if both and len(both) == len(first) + len(second) else None


def _longest_run(steps: list[Step], start: int) -> tuple[int, int]:
    """The number of steps in a turn, and of turns, that cover most from here on."""
    runs = []
    for period in range(1, _LONGEST_TURN + 1):
        end = start + period
        while end < len(steps) and steps[end] == steps[end - period]:
            end += 1
        runs.append((period, (end - start) // period))
    return max(runs, key=lambda run: run[0] * (run[1] - 1))


def _depth(scenario: Scenario) -> int:
    return max((1 + _depth(step.steps) for step in scenario if isinstance(step, Repeat)), default=0)
