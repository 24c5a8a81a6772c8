"""Plays scenes, and records their outcomes in a run."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from conformance.diagnosis.cause import Diagnosis
from conformance.harness.program_world import ProgramWorld
from conformance.model.case import Case
from conformance.model.errors import NoVerdictError
from conformance.model.results import CaseResult, Run, failure_of
from conformance.model.violation import Check, Violation
from conformance.spec.rules import RULES
from conformance.tools.probe.as_coordinator import AGREEMENT
from conformance.tools.probe.explaining import cause_of, rule_of
from conformance.tools.probe.scenes import ERROR_RULES, RELIES_ON, Scene
from conformance.tools.probe.script import DECODE_HINT, SLOW_HINT
from conformance.tools.probe.trials import Unsettled, settle

# One failure of these checks is proof, however much the program varies from run to run.
_ALWAYS_WRONG = (Check.ALIVE, Check.ANNOUNCEMENT, Check.FRAME, AGREEMENT)
# A worker's scenes adapt to the lengths that it sends, so in a worker these are proof too.
_WRONG_IN_A_WORKER = (Check.SILENCE, Check.NO_FRAME, Check.VALUES)
# These checks concern how a program ends after bad input, and not whether it noticed the input.
# After one of them fails, all other scenes with bad input are skipped.
_BAD_ENDINGS = (Check.ALIVE, Check.ERROR, Check.END, Check.SILENCE)


class Stage:
    def __init__(
        self,
        world: ProgramWorld,
        run: Run,
        length: int | None,
        rerun: str,
        on_result: Callable[[CaseResult], None],
    ) -> None:
        self.world, self.run = world, run
        self._length, self._rerun, self._on_result = length, rerun, on_result
        self._seconds = 0.0
        # The reasons why the program cannot pass, although it may be correct.
        self.doubts: list[NoVerdictError] = []
        # The (role, rule) pairs whose remaining scenes are skipped, as they would repeat a failure.
        self._closed: set[tuple[str, str]] = set()

    def play(self, scene: Scene) -> Violation | None:
        """Play the scene once, without recording a result."""
        start = time.monotonic()
        violation = self.world.attempt(partial(scene.body, self.world))
        self._seconds = time.monotonic() - start
        return violation

    def judge(
        self, scene: Scene, explain: Callable[[Violation], Diagnosis | None] = lambda _: None
    ) -> bool:
        """Play the scene until its outcome is settled, and record the result or the doubt.

        Return True if the scene passed, or is optional and the program ended before it. `explain`
        diagnoses a confirmed failure, and may raise NoVerdictError.
        """
        rule = scene.rules[0]
        if any((scene.role, other) in self._closed for other in (rule, *RELIES_ON.get(rule, ()))):
            return False
        try:
            outcome = self._settle(scene)
            if isinstance(outcome, Unsettled):
                if scene.is_optional and _is_stop(scene, outcome.violation):
                    return True
                raise _doubt_of(scene, outcome.violation)
            self.record(scene, outcome, explain(outcome) if outcome else None)
            if outcome is None:
                return True
            ends_badly = outcome.check in _BAD_ENDINGS
        except NoVerdictError as doubt:
            self.doubts.append(doubt)
            ends_badly = True
        closed = ERROR_RULES if ends_badly and rule in ERROR_RULES else [rule]
        self._closed.update((scene.role, other) for other in closed)
        return False

    def judge_each(self, scenes: Iterable[Scene]) -> None:
        for scene in scenes:
            self.judge(scene)

    def record(
        self,
        scene: Scene,
        violation: Violation | None,
        diagnosis: Diagnosis | None = None,
        *,
        is_uncertain: bool = False,
    ) -> None:
        if violation is None:
            for rule_id in scene.rules:
                case = Case(RULES[rule_id], scene.role, scene.variant)
                self._add(CaseResult(case, "pass", self._seconds / len(scene.rules)))
            return
        if violation.report:
            diagnosis = Diagnosis(violation.report.finding, None)
        diagnosis = diagnosis or cause_of(scene, violation, self._length)
        case = Case(rule_of(scene, violation, diagnosis), scene.role, scene.variant)
        result = replace(
            failure_of(case, violation),
            seconds=self._seconds,
            diagnosis=diagnosis.text if diagnosis else None,
            rerun=self._rerun,
            is_uncertain=is_uncertain,
        )
        self._add(result)

    def warn(self, scene: Scene, violation: Violation, diagnosis: str, hint: str) -> None:
        """Record a warning and a doubt, for a sign of a fault that a correct program may show."""
        self.record(scene, violation, Diagnosis(diagnosis, None), is_uncertain=True)
        self.doubts.append(NoVerdictError(f"{diagnosis}: {violation}", hint, violation.log))

    def _settle(self, scene: Scene) -> Violation | Unsettled | None:
        if scene.control is None:
            return self.play(scene)
        certain = _ALWAYS_WRONG + (_WRONG_IN_A_WORKER if scene.role == "worker" else ())
        control = partial(self.world.attempt, partial(scene.control, self.world))
        outcome = settle(
            partial(self.play, scene),
            control,
            is_certain=lambda violation: violation.check in certain,
            is_stop=partial(_is_stop, scene),
        )
        if scene.longer_body and isinstance(outcome, Violation) and outcome.arrays:
            fuller = self.play(replace(scene, body=scene.longer_body))
            return fuller if fuller and fuller.arrays else replace(outcome, arrays=None)
        return outcome

    def _add(self, result: CaseResult) -> None:
        self.run.results.append(result)
        self._on_result(result)


def _is_stop(scene: Scene, violation: Violation) -> bool:
    """True if the program only exited with status 0, as one with fewer rounds would."""
    if violation.check is Check.ERROR:
        return scene.may_have_stopped
    return violation.check is Check.SUCCESS and violation.kind == "wrong"


def _doubt_of(scene: Scene, violation: Violation) -> NoVerdictError:
    case = Case(RULES[scene.rules[0]], scene.role, scene.variant)
    cause = (
        f"the program behaves differently from run to run, so {case.id} is undecided: {violation}"
    )
    hint = f"give it fixed seeds and a fixed number of rounds; {DECODE_HINT}"
    return NoVerdictError(cause, SLOW_HINT if violation.kind == "hang" else hint, violation.log)
