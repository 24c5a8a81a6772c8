"""The search for the number that a failure depends on.

The failure's scenario is made simpler in one respect after another. Where the simplest value still
fails, it is kept. Where it passes, the boundary between the two is found by bisection.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from conformance.diagnosis.cause import Diagnosis
from conformance.diagnosis.causes.circumstances import LEAKS
from conformance.diagnosis.diagnose import is_misrounded, telling_rounds
from conformance.diagnosis.evidence import READS, ROUNDS, Evidence
from conformance.diagnosis.scenario import Scenario, Step
from conformance.diagnosis.simpler import simpler_failure
from conformance.model.events import Elided
from conformance.spec.rules import MAX_ELEMENTS, MAX_WORLD_SIZE, RULES, Rule

# Limits are mostly round numbers, so these are tried first.
_ROUND_NUMBERS = {
    *(factor * 2**power for factor in (1, 3) for power in range(23)),
    *(factor * 10**power for factor in (*range(1, 10), 15, 25, 75) for power in range(7)),
}
_LANDMARKS = sorted({number + step for number in _ROUND_NUMBERS for step in (-1, 0, 1)})
# By an offset in a frame that stands for them.
_CUTS = {
    2: "the count is cut in two",
    4: "the frame is cut after its count",
    6: "a value is cut in two",
    8: "the frame is cut between two values",
}
_ENDS = {0: "before a frame", 2: "inside the count", 4: "after the count", 10: "inside the values"}
# Their cases say for themselves what it takes to fail.
_OF_THE_EXAMPLE = ("stream.combined", "history.long-life")
_SHORT, _ALIGNED = 3, 64
_SMALL_WORLD = 8
_NOTABLE_PAUSE_SECONDS = 0.05


@dataclass(frozen=True)
class Trigger:
    text: str
    # The rule that covers that number.
    rule: Rule | None = None


def find_trigger(e: Evidence, diagnosis: Diagnosis | None, seconds: float) -> Trigger | None:
    """What has been found when the time is up."""
    search = _Search(e)
    with e.experiments.limited_to(seconds):
        search.run(diagnosis.rule if diagnosis else None)
    if not search.found:
        return None
    rules = (trigger.rule for trigger in search.found if trigger.rule)
    return Trigger("; ".join(trigger.text for trigger in search.found), next(rules, None))


class _Search:
    # The simplest scenario so far that fails.
    scenario: Scenario

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.found: list[Trigger] = []
        # In a few elements, another rounding may give the right sum by chance.
        self._short = _ALIGNED if is_misrounded(evidence) else _SHORT

    def run(self, broken: Rule | None) -> None:
        e = self.evidence
        if e.kind in ("unsupported", "malformed") or e.check in LEAKS:
            return
        simpler = simpler_failure(e)
        if not (e.calls or simpler):
            return
        if not simpler and e.needs_time_or_history:
            self._note(_long_past(e))
            return
        has_example = e.rule_id in _OF_THE_EXAMPLE and e.violation.example
        if not simpler and has_example and e.control_passes:
            self._note(f"only in {e.violation.example}")
            return
        if self._short == _ALIGNED and e.experiments.run("coordinator", telling_rounds):
            return
        if simpler and e.is_among_processes:
            e = simpler
        self.scenario = e.scenario
        # Many failures of one fault share their simplest scenario, and so its outcome.
        simplest = Scenario(e.role, (Step(e.verb, self._short),) * bool(e.history))
        if e.resembles(e.experiments.play(simplest)):
            self.scenario = simplest
        is_about_pieces = (broken.id if broken else e.rule_id) == "stream.split"
        if (
            broken
            and is_about_pieces
            and e.verb in READS
            and self.scenario == self.scenario.control()
        ):
            # A long frame is cut by chance, so its length says little.
            self._adopt(replace(self.scenario.alone(length=_SHORT), cuts=tuple(_CUTS)))
        failure = e.experiments.play(self.scenario)
        if failure and (self.scenario != e.scenario or e.resembles(failure)):
            self._simplify()
        elif is_about_pieces and (pause := e.longest_pause) >= _NOTABLE_PAUSE_SECONDS:
            self._note(f"only after a pause of {pause:.1f} s")

    def _simplify(self) -> None:
        self._adopt(self.scenario.control())
        if self.scenario.order and not self._adopt(replace(self.scenario, order=())):
            self._note("only when the workers connect out of rank order")
        if self.scenario.rank_cuts:
            self._note("only when the rank is cut in two", "stream.split")
        if self.scenario.steps and not self._adopt(replace(self.scenario, steps=())):
            self._history()
            self._peer()
        self._world()
        if len(self.scenario.steps) == 1:
            self._length()
        self._cuts()
        self._surplus()
        self._end()

    def _history(self) -> None:
        scenario = self.scenario
        *earlier, last = scenario.steps
        if self._adopt(scenario.alone()):
            return
        is_round = last.verb in ROUNDS
        rule = "allreduce.any-sequence" if is_round else "frame.any-length"
        rule = rule if scenario == scenario.control() else ""

        def repeated(times: int) -> Scenario:
            return replace(scenario, steps=(last,) * times)

        if self._fails(repeated(len(scenario.steps))):
            unit = "round" if is_round else f"`{last.verb}` number"
            self._bisect(repeated, 1, len(scenario.steps), lambda _, n: f"from {unit} {n:,}", rule)
            return
        for before in dict.fromkeys(
            [earlier[-1], max(earlier, key=lambda it: it.length), earlier[0]]
        ):
            if self._adopt(replace(scenario, steps=(before, last))):
                self._note(f"only when {_call(last)} follows {_call(before)}", rule)
                return
        self._note(f"only as call {len(scenario.steps):,} of this case, and not alone", rule)

    def _peer(self) -> None:
        scenario = self.scenario

        def at(peer: int) -> Scenario:
            return replace(scenario, steps=tuple(replace(it, peer=peer) for it in scenario.steps))

        if len({step.peer for step in scenario.steps}) == 1 and not self._adopt(at(0)):
            words = "passes with the peer of rank {:,} and fails with rank {:,}".format
            self._bisect(at, 0, scenario.steps[0].peer, lambda good, bad: words(good + 1, bad + 1))

    def _world(self) -> None:
        scenario = self.scenario
        if scenario.role == "worker":
            self._adopt(replace(scenario, size=2))
            scenario = self.scenario
            if not self._adopt(replace(scenario, number=1)):
                words = "passes as rank {:,} and fails as rank {:,}".format
                self._bisect(lambda n: replace(scenario, number=n), 1, scenario.number, words)
            return

        def sized(workers: int) -> Scenario:
            return replace(scenario, size=workers + 1)

        fewest = 1 + max((step.peer for step in scenario.steps), default=0)
        if scenario.size == 1 or scenario.order or self._adopt(sized(fewest)):
            return
        is_large = scenario.size > _SMALL_WORLD + 1
        rule = "range.world-size" if is_large and self._short != _ALIGNED else ""
        words = partial(_boundary, "worker")
        self._bisect(sized, fewest, scenario.size - 1, words, rule, MAX_WORLD_SIZE - 1)

    def _length(self) -> None:
        scenario = self.scenario
        step = scenario.steps[0]
        is_plain = scenario == scenario.control()

        def of_length(length: int) -> Scenario:
            ends_at = scenario.ends_at and min(scenario.ends_at, 4 * length + 3)
            return replace(scenario.alone(length=length), ends_at=ends_at)

        # A peer's frame cannot have fewer elements than none.
        shortest = max(self._short, -scenario.surplus)
        if not self._adopt(of_length(shortest)):
            passing, failing = shortest, step.length
        elif is_plain and not self._fails(of_length(_ALIGNED)):
            passing, failing = _ALIGNED, max(step.length, shortest)
        else:
            return
        rule = "allreduce.any-length" if step.verb in ROUNDS else "frame.any-length"
        if self.evidence.kind == "error" and self._fails(of_length(MAX_ELEMENTS)):
            rule = "range.frame-size"
        words = partial(_boundary, "element")
        rule = rule if is_plain and failing else ""
        self._bisect(of_length, passing, failing, words, rule, MAX_ELEMENTS)

    def _cuts(self) -> None:
        scenario = self.scenario
        if not scenario.cuts:
            return
        places = [
            text for cut, text in _CUTS.items() if self._fails(replace(scenario, cuts=(cut,)))
        ]
        if len(places) == len(_CUTS):
            places = ["the frame is cut in two, wherever that is"]
        elif not places:
            single = (cut for cut in scenario.cuts if self._fails(replace(scenario, cuts=(cut,))))
            cut = next(single, None)
            places = [
                f"the frame is cut at byte {cut:,}" if cut else "the frame is cut more than once"
            ]
        self._note(f"only when {' or '.join(places)}", "stream.split")

    def _surplus(self) -> None:
        scenario = self.scenario
        if not scenario.surplus or not scenario.steps[-1].length:
            return
        sides = {1: "longer", -1: "shorter"}
        failing = [word for by, word in sides.items() if self._fails(replace(scenario, surplus=by))]
        if len(failing) == 1:
            self._note(f"only when the peer's frame is {failing[0]} than the buffer")
        elif not failing:
            length = scenario.steps[-1].length
            theirs = length + scenario.surplus
            self._note(f"when a buffer of {length:,} gets {theirs:,}, and not one more or less")

    def _end(self) -> None:
        scenario = self.scenario
        if scenario.ends_at is None or scenario.steps[-1].length < _SHORT:
            return
        places = [text for at, text in _ENDS.items() if self._fails(replace(scenario, ends_at=at))]
        if len(places) < len(_ENDS):
            where = " or ".join(places) or f"at byte {scenario.ends_at:,}"
            self._note(f"only when the stream ends {where}")

    def _bisect(
        self,
        vary: Callable[[int], Scenario],
        passing: int,
        failing: int,
        words: Callable[[int, int], str],
        rule: str = "",
        largest: int = 0,
    ) -> None:
        """Note the boundary. If the time runs out, it is the nearest pair so far."""
        # Cases count upwards, so the number before the failing one has often just passed.
        guess = failing - 1 if failing > passing else failing + 1
        is_steady, is_isolated = True, False
        try:
            while abs(failing - passing) > 1:
                passing, failing = (
                    (passing, guess) if self._fails(vary(guess)) else (guess, failing)
                )
                low, high = sorted((passing, failing))
                between = [number for number in _LANDMARKS if low < number < high]
                guess = between[len(between) // 2] if between else (low + high) // 2
            # A failure that comes and goes has no boundary.
            is_steady = all(
                self._fails(vary(failing), repeat) and not self._fails(vary(passing), repeat)
                for repeat in (1, 2, 3)
            )
            is_isolated = passing < failing < largest and not self._fails(vary(failing + 1))
        finally:
            if is_steady:
                self.scenario = vary(failing)
                again = f", and passes again with {failing + 1:,}" * is_isolated
                self._note(words(passing, failing) + again, rule)

    def _fails(self, scenario: Scenario, repeat: int = 0) -> bool:
        return self.evidence.experiments.play(scenario, repeat) is not None

    def _adopt(self, simpler: Scenario) -> bool:
        if is_failing := self._fails(simpler):
            self.scenario = simpler
        return is_failing

    def _note(self, text: str, rule: str = "") -> None:
        self.found.append(Trigger(text, RULES.get(rule)))


def _long_past(e: Evidence) -> str:
    if e.hold:
        return f"only after {e.hold.seconds:g} s {e.hold.place.value}"
    past = e.all(Elided)[-1]
    return f"only after {_count(past.calls, 'call')} that moved {_count(past.size, 'byte')}"


def _count(number: int, unit: str) -> str:
    return f"{number:,} {unit}{'s' * (number != 1)}"


def _boundary(unit: str, passing: int, failing: int) -> str:
    return f"passes with {_count(passing, unit)} and fails with {failing:,}"


def _call(step: Step) -> str:
    return f"`{step.verb}` of {_count(step.length, 'element')}"
