"""Runs the coordinator's scenes in order, once its plain run in a world of 2 has passed."""

from dataclasses import replace
from functools import partial

from conformance.diagnosis.cause import Diagnosis
from conformance.diagnosis.causes.bursts import SWAPPED_VALUES
from conformance.model.errors import NoVerdictError
from conformance.model.violation import Check, Violation
from conformance.tools.probe import experiments, own_values, scenes, sums
from conformance.tools.probe.as_coordinator import AGREEMENT
from conformance.tools.probe.plain_runs import CoordinatorRun
from conformance.tools.probe.real_world import allowing_for_closes
from conformance.tools.probe.scenes import Scene
from conformance.tools.probe.script import Script
from conformance.tools.probe.stage import Stage

# A world of 5 tells more orders of addition apart. A world of 4 is the fallback for a program that
# needs a power of two to divide its data.
_LARGER_WORLDS = (5, 4)
_REFUSALS = (Check.CONNECTION, Check.LISTENER, Check.SUCCESS)


class CoordinatorRole:
    def __init__(self, stage: Stage, worker: Script | None, length: int | None) -> None:
        """`worker` is the program's script as a worker. If it is None, `length` is given."""
        self._stage, self._world = stage, stage.world
        self._worker, self._length = worker, length

    def judge(self, script: Script) -> None:
        sums_are_right = self.judge_sum(script) and self._judge_own_values(script)
        if sums_are_right:
            self._stage.judge(scenes.of_split_frame(script))
            sums_are_right = self._judge_later_sums(script)
        if sums_are_right and (later := script.later()):
            self._stage.judge(scenes.of_split_frame(later))
        others = scenes.again_later(scenes.of_coordinator, script)
        self._stage.judge_each(allowing_for_closes(others) if self._worker else others)
        if sums_are_right and (larger := self._larger_world()):
            self._judge_larger_world(larger)

    def judge_sum(self, script: Script) -> bool:
        """Run the basic test of the sum. Return True if it could be judged and passed."""
        if not script.filled:
            cause = "all of the program's rounds are empty, so no sum can be judged"
            self._stage.doubts.append(NoVerdictError(cause, "give it some values to add"))
            return False
        scene = scenes.of_sum(script)
        if sums.is_swamped(script.results[script.longest]).all():
            return self._stage.judge(scene, partial(self._explain_sum, script))
        if experiments.swaps_values(self._world, script):
            seen = "it reads or writes them with their bytes reversed"
            violation = Violation(Check.VALUES, "wrong", "little-endian values", seen)
            self._stage.record(scene, violation, SWAPPED_VALUES)
        else:
            self._judge_own_values(script)
        return False

    def _explain_sum(self, script: Script, violation: Violation) -> Diagnosis | None:
        """Return the cause of a wrong sum, if an experiment finds one.

        Raise NoVerdictError if the coordinator sent no result at all.
        """
        if violation.check is not Check.SUCCESS:
            return SWAPPED_VALUES if experiments.swaps_values(self._world, script) else None
        # A correct program may check a sum before sending it, and stop if training diverges.
        text = f"the coordinator gives no result for huge or non-finite values: {violation}"
        raise NoVerdictError(
            text, "make it send each result before checking the values", violation.log
        )

    def _judge_own_values(self, script: Script) -> bool:
        """Report any sign of a fault in rank 0's own values. Return True if there is none."""
        is_real = self._worker is not None
        oddity = own_values.wild_results(script, has_real_workers=is_real)
        oddity = oddity or own_values.left_out(self._world, script, has_real_workers=is_real)
        if oddity is None:
            return True
        variant = oddity.variant
        if script.world_size > 2:
            variant += f"-in-a-world-of-{script.world_size}"
        scene = Scene(("allreduce.star",), "coordinator", variant)
        violation = Violation(Check.VALUES, "wrong", oddity.expected, oddity.seen)
        if oddity.is_certain:
            self._stage.record(scene, violation, Diagnosis(oddity.diagnosis, None))
        else:
            self._stage.warn(scene, violation, oddity.diagnosis, oddity.hint)
        return False

    def _judge_later_sums(self, script: Script) -> bool:
        """Test the sum in every round, or in a few if large sums upset the program.

        Return True if no test failed or left a doubt.
        """
        bad_round = sums.first_bad_round(self._world, script)
        if bad_round and bad_round[1].check is AGREEMENT:
            self._stage.record(scenes.of_sum(replace(script, focus=bad_round[0])), bad_round[1])
            return False
        samples = {bad_round[0], script.filled[-1]} if bad_round else set()
        if script.world_size == 2 and (later := script.later()):
            samples.add(later.first)
        # Each of these runs has large values in only one round, so earlier sums cannot excuse a
        # wrong result.
        for index in sorted(samples.intersection(script.filled) - {script.longest}):
            if not self.judge_sum(replace(script, focus=index)):
                return False
        if bad_round is None or self._is_explained(script, *bad_round):
            return True
        cause = f"a round goes wrong only after large values in earlier ones: {bad_round[1]}"
        hint = "look for something left over from an earlier round, or for a race"
        self._stage.doubts.append(NoVerdictError(cause, hint, bad_round[1].log))
        return False

    def _is_explained(self, script: Script, index: int, violation: Violation) -> bool:
        """True if large sums before round `index` may have stopped rank 0 or grown its values."""
        if violation.check is not Check.VALUES:
            return violation.check is Check.SUCCESS
        if self._worker is None:
            again = sums.first_bad_round(self._world, script)
            return again is not None and again[0] == index > script.first
        end = min(index, len(self._worker) - 1)
        return experiments.reacts_to_sums(self._world, self._worker, end)

    def _larger_world(self) -> Script | None:
        """Return the script of a plain run in a larger world, or None if no such run passes."""
        for size in _LARGER_WORLDS:
            attempt = CoordinatorRun(self._stage, size, self._length)
            run = attempt.run
            if run.doubt:
                raise run.doubt
            if run.violation is None:
                return run.script
            # A program is free to refuse a world's size by exiting.
            is_stuck = run.is_unexplained and run.violation.kind == "hang"
            if run.script or is_stuck or run.violation.check not in _REFUSALS:
                if not (run.is_unexplained and run.script.filled) or self.judge_sum(run.script):
                    attempt.confirm()
                    run.record(self._stage)
                return None
        assert run.violation is not None
        sizes = " or ".join(map(str, sorted(_LARGER_WORLDS)))
        self._stage.warn(
            Scene(("sum.rank-order",), "coordinator", f"world-of-{size}"),
            run.violation,
            f"the program gives no result in a world of {sizes}",
            "only such a world shows the order of a sum; --role worker does not need one",
        )
        return None

    def _judge_larger_world(self, script: Script) -> None:
        stage, explain = self._stage, partial(self._explain_sum, script)
        if not (stage.judge(scenes.of_another_order(script)) and self.judge_sum(script)):
            return
        first, *others = scenes.of_special_sums(script)
        if self._judge_own_values(script) and stage.judge(first, explain):
            passed = [stage.judge(scene, explain) for scene in others]
            if all(passed):
                self._judge_later_sums(script)
        stage.judge_each(scenes.of_larger_world(script))
