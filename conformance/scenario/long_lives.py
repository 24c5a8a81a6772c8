"""The *long lives*: scenarios that repeat one kind of call until a port's counters wrap."""

import math
from dataclasses import dataclass

from conformance.scenario.editing import compact
from conformance.scenario.steps import (
    NewWorld,
    Repeat,
    Scenario,
    Step,
    Values,
    bad_call,
    call_of,
    frame_bytes,
    writes,
)

# A long life makes just over 2^16 calls, which cycle through the lengths in TURN. So it moves just
# over 2^27 bytes, in over 2^15 empty frames and as many others.
CALLS = 66_000
TURN = (*[0] * 30, *[5] * 28, 1_501, 29_001)
# This many turns are just over 2^10 frames.
_LEAD = 18


@dataclass(frozen=True)
class LongLife:
    verb: str
    role: str
    # The peer writes this many turns ahead, so that a port's queue is full when a counter wraps.
    lead: int = 0

    def __str__(self) -> str:
        return f"`{self.verb}` as {self.role}"

    def scenario(self, calls: int = CALLS, lengths: tuple[int, ...] = TURN) -> Scenario:
        port, peer = (0, 1) if self.role == "coordinator" else (1, 0)
        arrays = [Values(length) for length in lengths]
        frames: tuple[Step, ...] = () if self.verb == "send" else (writes(peer, *arrays),)
        turn = tuple(call_of(self.verb, port, peer, values) for values in arrays)
        turns = math.ceil(calls / len(lengths))
        lead = min(self.lead, turns)
        parts = [(lead, frames), (turns - lead, (*frames, *turn)), (lead, turn)]
        # A call with a bad index comes first, since the state that it leaves behind may matter only
        # once a counter has wrapped.
        return (
            NewWorld(2, port),
            bad_call(port, 1, None),
            *(Repeat(times, compact(steps)) for times, steps in parts if times),
        )

    @staticmethod
    def bytes_after(calls: int) -> int:
        """Return the bytes that this many calls move in one direction, in whole turns."""
        return calls // len(TURN) * sum(map(frame_bytes, TURN))


# Most ports share their `send` and `recv` between the roles, so the last two lives matter least.
LONG_LIVES = (
    LongLife("recv", "coordinator", _LEAD),
    LongLife("send", "worker"),
    LongLife("allreduce", "coordinator"),
    LongLife("allreduce", "worker"),
    LongLife("send", "coordinator"),
    LongLife("recv", "worker"),
)
