"""Diagnoses that take an experiment: fresh processes, asked what the failed case could not."""

from collections.abc import Callable
from functools import cached_property, partial

from conformance.diagnosis.sums import ANOTHER_ORDER, ANOTHER_ROUNDING
from conformance.diagnosis.values import LOST_BYTES, OF_SPECIAL_VALUES, SHORT_READ
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.model.implementation import Implementation
from conformance.model.violation import Violation, WrongValues
from conformance.spec.arrays import noise, same
from conformance.spec.oracle import frame, u32

_VAGUE_SUMS = (ANOTHER_ORDER, ANOTHER_ROUNDING)

# A wrong guess usually hangs. Giving up too soon costs only the diagnosis.
_WAIT_SCALE = 0.06
_VALUES = noise(3, seed=0)
_PAYLOAD = frame(_VALUES)[4:]

# The wording is that of the same mistakes seen on the wire, so that the summary joins them.
_RANK_DIALECTS = {
    "the rank is big-endian": (1).to_bytes(4, "big"),
    "the rank is announced counting from 0": u32(0),
    "the coordinator waits for more than the four bytes of a rank": u32(1) + bytes(4),
}
_FRAME_DIALECTS = {
    "the count is big-endian": (3).to_bytes(4, "big") + _PAYLOAD,
    "the count is in bytes": u32(12) + _PAYLOAD,
    "the count is written in 8 bytes": (3).to_bytes(8, "little") + _PAYLOAD,
    "the count is written in 2 bytes": (3).to_bytes(2, "little") + _PAYLOAD,
    "the values are written as float64": u32(3) + _VALUES.view("f4").astype("<f8").tobytes(),
}


class Experiments:
    """For one implementation in one role. Each is run at most once."""

    def __init__(self, implementation: Implementation, role: str, timeout: float) -> None:
        self._new_world = partial(World, implementation, role, timeout)

    def diagnose(self, violation: Violation) -> str | None:
        if violation.kind in ("unsupported", "malformed"):
            return violation.diagnosis
        if violation.diagnosis in _VAGUE_SUMS:
            return self.way_of_summing or violation.diagnosis
        if isinstance(violation, WrongValues) and violation.diagnosis in (None, *OF_SPECIAL_VALUES):
            # What spoils ordinary values spoils special ones too, and is easier to name there.
            plain = self._plain_exchange_failure
            if isinstance(plain, WrongValues):
                return plain.diagnosis
        # An abort is only the symptom of a misread count.
        if violation.diagnosis and violation.kind != "crash":
            return violation.diagnosis
        if self._plain_exchange_failure is None:
            suspicion = violation.suspicion
            upheld = suspicion if suspicion and self.upholds(suspicion) else None
            return ": ".join(filter(None, [violation.diagnosis, upheld])) or None
        if "rank" in violation.scripted and self._rank_dialect:
            return self._rank_dialect
        if "frame" in violation.scripted and self._frame_dialect:
            return self._frame_dialect
        if violation.kind == "hang" and violation.expected == "a reply to `worker`":
            return self._awaited_answer
        return violation.diagnosis

    def upholds(self, suspicion: str) -> bool:
        """Whether no more basic fault shows, which could fail a case that aims at another."""
        if self._plain_exchange_failure is not None:
            return False
        return not self._stream_faults or suspicion in self._stream_faults

    @cached_property
    def _stream_faults(self) -> list[str]:
        def in_pieces(world: World) -> None:
            if world.role == "coordinator":
                joining, worker = world.start_coordinator(2), world.connect("scripted 1")
                worker.write_in_pieces(u32(1), [2], part="rank")
                joining.expect_ok()
                scripted = ScriptedWorld(world, joining.rank, [worker])
            else:
                scripted = ScriptedWorld.join(world)
            receiving = scripted.rank.recv(0)
            scripted.peers[0].write_in_pieces(frame(_VALUES), [2, 6])
            receiving.expect_values(_VALUES)

        def in_one_write(world: World) -> None:
            scripted = ScriptedWorld.join(world)
            scripted.peers[0].write(frame(_VALUES) * 2)
            for _ in range(2):
                scripted.rank.recv(0).expect_values(_VALUES)

        experiments = {SHORT_READ: in_pieces, LOST_BYTES: in_one_write}
        return [cause for cause, experiment in experiments.items() if self._failure_of(experiment)]

    @cached_property
    def _plain_exchange_failure(self) -> Violation | None:
        def exchange(world: World) -> None:
            for size in (3, 2):
                scripted = ScriptedWorld.join(world, size)
                scripted.check_send(scripted.fresh(67))
                scripted.check_recv(scripted.fresh(67))
                for length in (67, 67, 1, 2, 4, 3):
                    scripted.check_exact_round(length)
                scripted.check_usable()
                scripted.check_usable()
                world.finish()

        return self._failure_of(exchange)

    @cached_property
    def way_of_summing(self) -> str | None:
        """The cause of a misrounded sum, from rounds with enough ranks and elements to tell."""

        def rounds(world: World) -> None:
            scripted = ScriptedWorld.join(world, 5, order=(2, 4, 1, 3), role="coordinator")
            for arrival in ((1, 2, 3, 4), (3, 1, 4, 2)):
                scripted.check_allreduce(scripted.inputs(200), arrival)

        failure = self._failure_of(rounds)
        return failure.diagnosis if failure else None

    @cached_property
    def _rank_dialect(self) -> str | None:
        def join(world: World, announcement: bytes) -> None:
            joining = world.start_coordinator(2)
            worker = world.connect("scripted 1")
            worker.write(announcement)
            joining.expect_ok()

        return self._spoken(join, u32(1), _RANK_DIALECTS)

    @cached_property
    def _frame_dialect(self) -> str | None:
        def receive(world: World, spelling: bytes) -> None:
            scripted = ScriptedWorld.join(world)
            scripted.peers[0].write(spelling)
            receiving = scripted.rank.recv(0)
            # Whoever gets the count's byte order wrong may do so for the values too.
            if not same(_VALUES.byteswap(), receiving.values()):
                receiving.expect_values(_VALUES)

        return self._spoken(receive, frame(_VALUES), _FRAME_DIALECTS)

    @cached_property
    def _awaited_answer(self) -> str | None:
        def join(world: World, answer: bytes) -> None:
            world.listen()
            joining = world.start_worker(1, 2)
            world.accepted().write(answer)
            joining.wait()

        return self._spoken(join, b"", {"the worker waits for an answer to its rank": u32(2)})

    def _spoken(
        self, attempt: Callable[[World, bytes], None], right: bytes, dialects: dict[str, bytes]
    ) -> str | None:
        """The mistake whose spelling is understood, if the right one is not."""

        def understands(spelling: bytes) -> bool:
            return self._failure_of(lambda world: attempt(world, spelling)) is None

        if understands(right):
            return None
        return next((cause for cause, spelling in dialects.items() if understands(spelling)), None)

    def _failure_of(self, experiment: Callable[[World], None]) -> Violation | None:
        try:
            with self._new_world() as world:
                world.loop.wait_scale = _WAIT_SCALE
                experiment(world)
        except Violation as violation:
            return violation
        return None
