"""Scenarios that make one kind of call, alone, for longer than counters and budgets last."""

import math
from dataclasses import dataclass

from conformance.scenario.editing import compact
from conformance.scenario.steps import (
    NewWorld,
    Repeat,
    Scenario,
    Step,
    Values,
    allreduce,
    bad_call,
    frame_bytes,
    recv,
    send,
    writes,
)

# Just over 2^16. With the lengths of this turn, they move just over 2^27 bytes, and over 2^15 of
# their frames are empty, and as many are not.
CALLS = 66_000
TURN = (*[0] * 30, *[5] * 28, 1_501, 29_001)
# Just over 2^10 frames.
_LEAD = 18


@dataclass(frozen=True)
class LongLife:
    verb: str
    role: str
    # For this many turns the peer stays ahead, so that a port's queue is full when a counter wraps.
    lead: int = 0

    def __str__(self) -> str:
        return f"`{self.verb}` as {self.role}"

    def scenario(self, calls: int = CALLS, lengths: tuple[int, ...] = TURN) -> Scenario:
        port, peer = (0, 1) if self.role == "coordinator" else (1, 0)
        arrays = [Values(length) for length in lengths]
        frames: tuple[Step, ...] = () if self.verb == "send" else (writes(peer, *arrays),)
        turn: list[Step] = []
        for values in arrays:
            kinds = {"send": send(port, peer, values), "recv": recv(port, peer)}
            turn.append(kinds.get(self.verb) or allreduce(port, values))
        turns = math.ceil(calls / len(lengths))
        lead = min(self.lead, turns)
        parts = [(lead, frames), (turns - lead, (*frames, *turn)), (lead, tuple(turn))]
        # What a refused call leaves behind may matter only once a counter has wrapped.
        return (
            NewWorld(2, port),
            bad_call(port, 1, None),
            *(Repeat(times, compact(steps)) for times, steps in parts if times),
        )

    @staticmethod
    def bytes_after(calls: int) -> int:
        """Each way that its calls move any."""
        return calls // len(TURN) * sum(map(frame_bytes, TURN))


# The roles mostly share their `send` and `recv`, so the last two can be spared if time is short.
LONG_LIVES = (
    LongLife("recv", "coordinator", _LEAD),
    LongLife("send", "worker"),
    LongLife("allreduce", "coordinator"),
    LongLife("allreduce", "worker"),
    LongLife("send", "coordinator"),
    LongLife("recv", "worker"),
)
