"""Defines `run_ranks` and the checks of its arguments.

This module is imported with the package, so it leaves `launch`, which loads pytest, until a call.
"""

import math
import numbers
from collections.abc import Callable
from inspect import isasyncgenfunction, iscoroutinefunction, isgeneratorfunction
from typing import TYPE_CHECKING, Concatenate, TypeVar

if TYPE_CHECKING:
    from tcpreduce import TcpTransport

Result = TypeVar("Result")

TIMEOUT = 30.0
# This is far more than a test needs, and few enough that a typo cannot bring the host down.
_MOST_RANKS = 256


def run_ranks(
    function: "Callable[Concatenate[TcpTransport, ...], Result]",
    world_size: int,
    /,
    *args: object,
    timeout: float | None = TIMEOUT,
) -> list[Result]:
    """Call `function(transport, *args)` in `world_size` new processes that have joined a world.

    Return their values in rank order. Raise `RankFailure` if a rank raises, exits or dies, or is
    still running after `timeout` seconds.
    """
    __tracebackhide__ = True
    from conformance.testing.launch import launch
    from conformance.testing.pickling import RankFunction

    check_function(function)
    check_world_size(world_size)
    check_timeout(timeout)
    return launch(RankFunction(function, args), int(world_size), timeout)


def check_function(function: object) -> None:
    if not callable(function):
        raise TypeError(f"the function to run must be callable, got {function!r}")
    if iscoroutinefunction(function) or isasyncgenfunction(function):
        raise TypeError("a rank cannot run an async function; call asyncio.run in a plain one")
    if isgeneratorfunction(function):
        raise TypeError("a rank cannot run a generator function; remove its `yield`")


def check_world_size(size: object) -> None:
    if isinstance(size, bool) or not isinstance(size, numbers.Integral):
        raise TypeError(f"a world size must be an integer, got {size!r}")
    if not 1 <= int(size) <= _MOST_RANKS:
        raise ValueError(f"a world size must be from 1 to {_MOST_RANKS}, got {size}")


def check_timeout(timeout: object) -> None:
    if timeout is None:
        return
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds or None, got {timeout!r}")
    if not 0 < float(timeout) < math.inf:
        raise ValueError(f"timeout must be above 0 and finite, or None, got {timeout}")
