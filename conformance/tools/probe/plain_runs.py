"""The plain run in each role, which records the script and decides if a verdict is possible."""

from dataclasses import dataclass, replace

from conformance.diagnosis.cause import Diagnosis
from conformance.model.errors import NoVerdictError
from conformance.model.violation import Check, Violation
from conformance.tools.probe import as_worker, experiments, sums
from conformance.tools.probe.real_world import EXIT_HINT, RealWorld
from conformance.tools.probe.scenes import PLAIN, PLAIN_RULES, Scene
from conformance.tools.probe.script import DECODE_HINT, SLOW_HINT, Script, beyond_rounds
from conformance.tools.probe.stage import Stage
from conformance.tools.probe.trials import TRIALS

_HOW_TO_TELL = (
    "put {address}, {rank} and {world_size} among the program's arguments, or make it read"
    " TCPREDUCE_ADDR, RANK and WORLD_SIZE"
)


@dataclass(frozen=True)
class PlainRun:
    """What a plain run recorded, and how it ended."""

    scene: Scene
    script: Script
    violation: Violation | None
    diagnosis: Diagnosis | None = None
    # Why the run was broken off, if it neither passed nor had a violation.
    doubt: NoVerdictError | None = None

    @property
    def is_unexplained(self) -> bool:
        """True if the program stopped or hung, and no cause is known."""
        return bool(self.violation and self.violation.check is Check.SUCCESS and not self.diagnosis)

    def record(self, stage: Stage) -> None:
        scene = self.scene
        if not (self.violation or self.script.filled):
            # Only empty frames were seen, and a count of 0 is the same in either byte order.
            rules = tuple(rule for rule in scene.rules if rule != "frame.count-little-endian")
            scene = replace(scene, rules=rules)
        stage.record(scene, self.violation, self.diagnosis)


def as_a_worker(
    stage: Stage, length: int | None, role: str | None, real_script: Script
) -> PlainRun:
    """Do the plain run as a worker.

    `real_script` is empty, or holds the results of a real world for a worker that checks its sums.
    """
    script, real_script = Script(), replace(real_script, checks_sums=bool(real_script))

    def body(_: object) -> None:
        nonlocal script
        script = Script(checks_sums=real_script.checks_sums)
        as_worker.plain_run(stage.world, script, real_script, length, to_the_end=role == "worker")

    scene = Scene(PLAIN_RULES, "worker", PLAIN, body)
    violation, diagnosis = stage.play(scene), None
    if violation and violation.check is Check.CONNECTION:
        alone = "--length N" if role else "--role coordinator --length N"
        hint = f"{_HOW_TO_TELL}; if it can only coordinate, give {alone}"
        raise _never_spoke("a worker", violation, _HOW_TO_TELL if role == "worker" else hint)
    if violation and violation.check in (Check.SUCCESS, Check.ALIVE):
        diagnosis = experiments.misread_by_worker(stage.world, script)
    return PlainRun(scene, script, violation, diagnosis)


def why_it_stopped(worker: PlainRun) -> NoVerdictError:
    """Return the doubt to raise for a worker's plain run that `is_unexplained`."""
    violation = worker.violation
    assert violation is not None
    if violation.kind == "hang":
        return beyond_rounds(f"as a worker, {violation}", violation.log, SLOW_HINT)
    if not len(worker.script.results[-1]):
        what = "as a worker it sends an empty frame and refuses an empty result, as in `broadcast`"
        return beyond_rounds(what, violation.log)
    cause = f"the program fails as a worker although its input was correct: {violation}"
    return NoVerdictError(cause, EXIT_HINT, violation.log)


class CoordinatorRun:
    """The plain run as the coordinator, which starts when this object is created.

    The workers are copies of the program, or are scripted if `length` is given.
    """

    def __init__(self, stage: Stage, size: int, length: int | None) -> None:
        self._stage, self._size, self._length = stage, size, length
        self._real = RealWorld(stage.world, size, length)
        self.run = self._play()

    def explain(self) -> PlainRun:
        """Return the run, with a diagnosis if a wrong encoding left its first round unanswered.

        This works only in a world of 2. Raise NoVerdictError if the program never listened.
        """
        run = self.run
        if run.violation and run.violation.check is Check.LISTENER:
            hint = f"{_HOW_TO_TELL}; if it can only be a worker, give --role worker"
            raise _never_spoke("the coordinator", run.violation, hint)
        if run.is_unexplained and run.scene.role == "coordinator" and not run.script.filled:
            cause = experiments.misread_by_coordinator(self._stage.world, self._real.length)
            self.run = replace(run, diagnosis=cause)
        return self.run

    def confirm(self) -> None:
        """Raise NoVerdictError unless the run passed, or its failure is the program's fault."""
        run, violation = self.run, self.run.violation
        if run.doubt:
            raise run.doubt
        if violation is None:
            return
        if violation.check in (Check.CONNECTION, Check.LISTENER, Check.READING):
            raise NoVerdictError(
                f"copies of the program could not run together: {violation}",
                SLOW_HINT,
                violation.log,
            )
        if not run.is_unexplained:
            return
        cause = f"as the {run.scene.role}, the program stops making progress: {violation}"
        if violation.kind == "hang":
            raise NoVerdictError(cause, f"{SLOW_HINT}; {DECODE_HINT}", violation.log)
        if self._length is not None:
            hint = f"check that all its rounds have --length elements; {EXIT_HINT}"
            raise NoVerdictError(cause, hint, violation.log)
        if not all(sums.is_swamped(result).all() for result in run.script.results):
            raise NoVerdictError(cause, sums.WILD_HINT, violation.log)
        # probe starts the coordinator after the workers, so a worker that fails this early may only
        # have tired of waiting.
        if (
            run.scene.role == "worker"
            and run.script.played < 2
            and not self._real.has_ended_together
        ):
            raise NoVerdictError(cause, EXIT_HINT, violation.log)
        # Ranks whose rounds depend on the clock or on their address may disagree only because probe
        # is between them. So the failure counts only if it repeats exactly.
        signature = self._signature(run)
        if any(self._signature(self._play()) != signature for _ in range(TRIALS)):
            hint = (
                f"the runs differ; give it fixed seeds and a fixed number of rounds; {DECODE_HINT}"
            )
            raise NoVerdictError(cause, hint, violation.log)

    def _play(self) -> PlainRun:
        scene = Scene(PLAIN_RULES, "coordinator", PLAIN, lambda _: self._real.play())
        try:
            violation = self._stage.play(scene)
        except NoVerdictError as doubt:
            return PlainRun(scene, self._real.script, None, doubt=doubt)
        if violation:
            # A failure in the join is not a failed set-up here, since this run tests the join too.
            violation = replace(violation, in_setup=False)
            scene = replace(scene, role=self._real.role)
        if self._size > 2 or scene.role == "worker":
            scene = replace(scene, variant=f"{PLAIN}-in-a-world-of-{self._size}")
        return PlainRun(scene, self._real.script, violation)

    def _signature(self, run: PlainRun) -> object:
        """Return what must be equal for two failures to count as the same.

        The failing round is left out if all ranks ended together after it.
        """
        if run.violation is None:
            return None
        where = None if self._real.has_ended_together else (run.script.played, self._real.length)
        return run.scene.role, run.violation.seen, where


def _never_spoke(role: str, violation: Violation, hint: str) -> NoVerdictError:
    cause = f"as {role}, the program never spoke the protocol: {violation}"
    if "exited" not in violation.seen:
        hint += f"; {SLOW_HINT}"
    return NoVerdictError(cause, hint, violation.log)
