"""Bytes that arrive with an earlier frame, and so may be in the port's hands before their call."""

from conformance.cases.coincidence import Cast
from conformance.scenario.steps import Step, Values, frame_bytes, recv, writes

# How many bytes come along.
AHEAD = {"nothing": 0, "half the count": 2, "the count": 4, "one value and a byte": 9, "all": 2**32}
_EARLIER = Values(2, "exact")


def in_two_parts(
    cast: Cast, peer: int, values: Values, ahead: str, earlier: str = "recv", missing: int = 0
) -> tuple[list[Step], list[Step]]:
    """An earlier call, whose frame has the start of these values behind it; and then the rest.

    The last `missing` bytes of the frame are never written.
    """
    end = frame_bytes(values.length) - missing
    up_to = end if missing else None
    rest: list[Step] = []
    if not AHEAD[ahead]:
        first = writes(peer, _EARLIER)
        rest.append(writes(peer, values, up_to=up_to))
    elif AHEAD[ahead] < end:
        first = writes(peer, _EARLIER, values, up_to=AHEAD[ahead])
        rest.append(writes(peer, up_to=up_to))
    else:
        first = writes(peer, _EARLIER, values, up_to=up_to)
    if earlier == "recv":
        return [first, recv(cast.port, peer)], rest
    call, *others = cast.round(_EARLIER, without=peer)
    return [call, first, *others], rest
