"""Setting a scene under a short deadline, which a slow machine must not fail."""

from collections.abc import Callable
from typing import TypeVar

from conformance.harness.rank import Rank
from conformance.harness.world import World
from conformance.model.violation import ViolationError

Scene = TypeVar("Scene")

SHORT_MILLISECONDS = 80
DISTANT_MILLISECONDS = 600_000


def with_deadline(world: World, milliseconds: int) -> Rank:
    rank = world.spawn("rank 1" if world.role == "worker" else "rank 0")
    rank.request("timeout", milliseconds).expect_ok()
    rank.deadline = milliseconds / 1000
    return rank


def under_a_deadline(
    world: World, set_up: Callable[[Rank], Scene], milliseconds: int = SHORT_MILLISECONDS
) -> tuple[Scene, float]:
    """The scene, and the deadline in seconds: the shortest under which it could be set up."""
    while True:
        try:
            return set_up(with_deadline(world, milliseconds)), milliseconds / 1000
        except ViolationError as error:
            milliseconds *= 3
            if error.violation.kind != "error" or milliseconds / 1000 > world.loop.timeout * 0.8:
                raise
            world.clear()
