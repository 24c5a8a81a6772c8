"""Groups the workers on one TCP port into worlds, and weighs whether it is a coordinator's port."""

from enum import IntEnum

from conformance.model.errors import NoVerdictError
from conformance.model.events import BytesWritten
from conformance.spec.decoder import HEADER_BYTES
from conformance.spec.oracle import u32
from conformance.spec.rules import MAX_ELEMENTS, MAX_WORLD_SIZE, RULES
from conformance.tools.decode.findings import Finding, lane
from conformance.tools.decode.streams import CapturedWorker
from conformance.tools.decode.world import Allowance, WorldDecoder


class Sign(IntEnum):
    """How strong the evidence is that a port is a coordinator's.

    A rank alone is weak evidence, since many protocols start with a small number.
    """

    NONE = 0
    # A client sent what may be a rank, and nothing suggests another protocol.
    RANK = 1
    # A client sent a rank and a frame, correctly or in a known wrong encoding.
    FRAME = 2


class Port:
    """The connections to one TCP port."""

    def __init__(self, number: int, allowance: Allowance) -> None:
        self.number = number
        self.worlds: list[WorldDecoder] = []
        self.world_of: dict[CapturedWorker, WorldDecoder] = {}
        # The findings about wrong announcements, which belong to no world.
        self.findings: list[Finding] = []
        self.sign_of_findings = Sign.NONE
        self.strays = 0
        # Why some connection cannot be read. This matters only on a coordinator's port.
        self.problem: NoVerdictError | None = None
        self._allowance = allowance
        # The latest world at each coordinator address, and the latest at any address.
        self._latest: dict[str, WorldDecoder] = {}
        self._newest: WorldDecoder | None = None

    def join(self, worker: CapturedWorker) -> None:
        address = worker.coordinator
        world = self._world_for(worker)
        if (first := world.worker_of(worker.rank)) and first.coordinator != address:
            # One rank has joined at two addresses, so they are two coordinators after all.
            moved, world = world.release(address), self._new_world(address)
            for other in moved:
                self._admit(other, world)
        self._latest[address] = self._newest = world
        if first := world.worker_of(worker.rank):
            world.note(_duplicate(first, worker))
            # The duplicate gets a world of its own, so that its framing is still judged.
            world = self._new_world(address)
        self._admit(worker, world)

    def sign(self) -> Sign:
        """Return the strongest sign on this port. The worlds must be finished first."""
        if self.problem and not (self.worlds or self.strays):
            return max(Sign.RANK, self.sign_of_findings)
        signs = [_sign_of(worker, world) for worker, world in self.world_of.items()]
        return max([self.sign_of_findings, *signs])

    def _world_for(self, worker: CapturedWorker) -> WorldDecoder:
        own, newest = self._latest.get(worker.coordinator), self._newest
        if own and own.may_take(worker.rank):
            return own
        # Workers may reach one coordinator by loopback, by several interfaces or through NAT.
        if newest and newest.may_take(worker.rank) and not newest.worker_of(worker.rank):
            return newest
        return self._new_world(worker.coordinator)

    def _admit(self, worker: CapturedWorker, world: WorldDecoder) -> None:
        self.world_of[worker] = world
        world.admit(worker)

    def _new_world(self, coordinator: str) -> WorldDecoder:
        self.worlds.append(WorldDecoder(self.number, coordinator, self._allowance))
        return self.worlds[-1]


def _sign_of(worker: CapturedWorker, world: WorldDecoder) -> Sign:
    if world.good_rounds:
        return Sign.FRAME
    if worker.rank > MAX_WORLD_SIZE or worker.may_be_length:
        return Sign.NONE
    is_misencoded = any(
        finding.rule.group == "frame" and finding.diagnosis and finding.ranks == [worker.rank]
        for finding in world.findings
    )
    if worker.sends.is_framed or is_misencoded:
        return Sign.FRAME
    sent, answer = worker.sends.next_frame, worker.gets.next_frame
    count = sent.length if sent and sent.length <= MAX_ELEMENTS else None
    # A coordinator that gets no whole frame waits or hangs up. Other servers reply.
    has_replied = worker.gets.remainder and not (answer and answer.length == count)
    is_plausible = worker.is_announced_alone or count is not None
    return Sign.RANK if is_plausible and not has_replied else Sign.NONE


def _duplicate(first: CapturedWorker, second: CapturedWorker) -> Finding:
    return Finding(
        RULES["join.duplicate-rank"],
        second.joined,
        [second.rank],
        f"one worker of rank {first.rank}",
        f"both {first.address} and {second.address} announced it",
        [
            BytesWritten(
                lane(worker.rank),
                u32(worker.rank),
                HEADER_BYTES,
                f"from {worker.address}",
                time=worker.joined,
            )
            for worker in (first, second)
        ],
        "two workers announce the same rank",
        is_certain=False,
    )
