"""Faults in the arithmetic of the sum."""

import numpy as np

from conformance.implementations.mutants.plain import Plain, PortError, Socket
from conformance.implementations.mutants.registry import fault
from conformance.implementations.serving import Floats


@fault("sum.rank-order", "summed in arrival order")
class SumsInArrivalOrder(Plain):
    def in_order(self, shares: dict[Socket, Floats]) -> list[Floats]:
        return list(shares.values())


@fault("sum.rank-order", "summed in the order of connecting")
class SumsInConnectOrder(Plain):
    def add_up(self, inputs: list[Floats]) -> Floats:
        joined = [self.peers.index(peer) + 1 for peer in self.accepted if peer in self.peers]
        return super().add_up([inputs[rank] for rank in [0, *joined]])


@fault("sum.rank-order", "the coordinator's values are added last")
class AddsOwnValuesLast(Plain):
    def add_up(self, inputs: list[Floats]) -> Floats:
        return super().add_up([*inputs[1:], inputs[0]])


@fault("sum.rank-order", "summed in reverse rank order")
class SumsInReverse(Plain):
    def add_up(self, inputs: list[Floats]) -> Floats:
        return super().add_up(inputs[::-1])


@fault("sum.rank-order", "summed in pairs, as a tree")
class SumsAsATree(Plain):
    def add_up(self, inputs: list[Floats]) -> Floats:
        while len(inputs) > 1:
            inputs = [
                Plain.add_up(self, inputs[start : start + 2]) for start in range(0, len(inputs), 2)
            ]
        return inputs[0]


@fault("sum.float32", "accumulated in float64")
class AccumulatesInDouble(Plain):
    def add_up(self, inputs: list[Floats]) -> Floats:
        total = inputs[0].astype(np.float64)
        for values in inputs[1:]:
            total += values
        return total.astype(np.float32)


@fault("sum.float32", "large values are clipped before they are added")
class ClipsGradients(Plain):
    def add(self, total: Floats, values: Floats) -> Floats:
        return super().add(total, values.clip(-1e6, 1e6))


@fault("sum.signed-zero", "the sign of zero is lost")
class StartsFromZero(Plain):
    def add_up(self, inputs: list[Floats]) -> Floats:
        return super().add_up([np.zeros_like(inputs[0]), *inputs])


@fault("sum.subnormals", "subnormals are flushed to zero")
class FlushesToZero(Plain):
    def add(self, total: Floats, values: Floats) -> Floats:
        def flushed(array: Floats) -> Floats:
            is_tiny = abs(array) < np.finfo(np.float32).tiny
            return np.where(is_tiny, np.copysign(np.float32(0), array), array)

        return flushed(super().add(flushed(total), flushed(values)))


@fault("sum.non-finite", "infinities or NaNs are replaced by finite values")
class SanitisesResult(Plain):
    def add_up(self, inputs: list[Floats]) -> Floats:
        return np.nan_to_num(super().add_up(inputs))


@fault("sum.non-finite", "an infinity or a NaN is treated as an error")
class OverflowIsAnError(Plain):
    def add(self, total: Floats, values: Floats) -> Floats:
        if np.any(np.isinf(total + values) & np.isfinite(total) & np.isfinite(values)):
            raise PortError("float too large to pack")
        return total + values
