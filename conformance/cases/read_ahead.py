"""Builds steps in which the start of a frame arrives together with the frame before it.

A port that reads ahead then already holds those bytes when the call that wants them begins.
"""

from conformance.cases.coincidence import Cast
from conformance.scenario.steps import Step, Values, frame_bytes, recv, writes

# Each entry is how many bytes of the frame arrive early.
AHEAD = {"nothing": 0, "half the count": 2, "the count": 4, "one value and a byte": 9, "all": 2**32}
_EARLIER = Values(2, "exact")


def in_two_parts(
    cast: Cast, peer: int, values: Values, ahead: str, earlier: str = "recv", missing: int = 0
) -> tuple[list[Step], list[Step]]:
    """Return two lists of steps that deliver a frame of `values` from `peer`.

    The first list is an `earlier` call, whose own frame is followed by the start of this frame. The
    second list writes the rest, except for the last `missing` bytes.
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
