"""What an episode's ranks are given, and the results and bytes that must come of it."""

from bisect import bisect_right
from collections import defaultdict

import numpy as np

from conformance.model.violation import Check, fail
from conformance.spec.arrays import LARGEST, SIGN, Bits, noise, patterns
from conformance.spec.oracle import frame, rank_order_sum, u32
from conformance.spec.special_values import HALF_ULP, ONE, SPECIAL_BITS
from conformance.tools.soak.schedule import Episode, Route, Step, ends

# No sum of these is a NaN, whose bits a port may choose.
_ADDENDS = patterns([0, SIGN, SIGN, SIGN, 1, 0x807FFFFF, ONE, HALF_ULP, LARGEST, LARGEST | SIGN])
_SENT = patterns([word for words in SPECIAL_BITS.values() for word in words])
_SHOWN_BYTES = 8


class Traffic:
    def __init__(self, episode: Episode) -> None:
        self._steps = episode.steps
        size = len(episode.members)
        # By step: each rank's values, and what a call that succeeds returns.
        self.inputs: list[dict[int, Bits]] = []
        self.results: list[Bits] = []
        # By route: the whole stream, and where each step's part of it starts.
        self._streams: defaultdict[Route, bytearray] = defaultdict(bytearray)
        self.starts: defaultdict[Route, list[int]] = defaultdict(list)
        every_route = Step("allreduce", 0).routes(size)
        for step in episode.steps:
            givers = [ends(step.route)[0]] if step.verb == "send" else range(size)
            inputs = {rank: _values(step, rank) for rank in givers}
            addends = [*inputs.values()]
            result = addends[0] if step.verb == "mismatch" else rank_order_sum(addends)
            self.inputs.append(inputs)
            self.results.append(result)
            for route in every_route:
                self.starts[route].append(len(self._streams[route]))
            for worker, upward in step.routes(size):
                values = inputs[worker] if upward else result
                message = u32(worker) if step.verb == "join" else frame(values)
                self._streams[worker, upward] += message

    def end_of(self, route: Route, index: int) -> int:
        return self.starts[route][index] + self._steps[index].message_bytes(route)

    def check(self, route: Route, sender: str, offset: int, piece: bytes) -> None:
        """Whatever goes wrong, a rank writes nothing but the start of the right bytes."""
        stream, starts = self._streams[route], self.starts[route]
        due = stream[offset : offset + len(piece)]
        if due == piece:
            return
        same = np.frombuffer(due, np.uint8) == np.frombuffer(piece[: len(due)], np.uint8)
        receiver = f"rank {ends(route)[1]}"
        if not same.all():
            wrong = int(same.argmin())
            index = bisect_right(starts, offset + wrong) - 1
            verb = self._steps[index].verb
            # A round that fails has no right sum, and a coordinator may have begun to send one.
            if verb != "mismatch" or route[1]:
                shown = slice(wrong, wrong + _SHOWN_BYTES)
                place = f"from byte {offset + wrong - starts[index]} of step {index}"
                check = {"join": Check.ANNOUNCEMENT, "send": Check.FRAME}.get(verb, Check.VALUES)
                expected = f"{due[shown].hex()} for {receiver}, {place}"
                fail(check, "wrong", expected, f"{sender} wrote {piece[shown].hex()}")
        if extra := piece[len(due) :][:_SHOWN_BYTES]:
            seen = f"{sender} wrote {extra.hex()}"
            fail(Check.SILENCE, "wrong", f"no more bytes for {receiver}", seen)


def _values(step: Step, rank: int) -> Bits:
    values = noise(step.length_at(rank), step.seed + rank)
    choices = _SENT if step.verb == "send" else _ADDENDS
    if step.seed % 4 == 0:
        choices = patterns([0])
    return choices[values % len(choices)] if step.has_edge_values else values
