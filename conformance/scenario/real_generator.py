"""Generates random scenarios in which the port plays every rank, over faulty connections."""

from dataclasses import dataclass, field, replace
from random import Random

from conformance.scenario.lengths import random_length
from conformance.scenario.links import PIECES
from conformance.scenario.steps import (
    FATAL_FAULTS,
    Call,
    Fault,
    FaultKind,
    Join,
    NewWorld,
    Scenario,
    Sleep,
    Step,
    Values,
    allreduce,
    frame_bytes,
    only,
    recv,
    send,
)

# A route is a sender and a receiver.
Route = tuple[int, int]

_TEMPORARY_FAULTS: tuple[FaultKind, ...] = (
    *("delay", "throttle", "chop", "chop", "chop"),
    *("stall", "partition", "stop"),
)
# A long pause is just under the shortest legal deadline, or over it. Such pauses cost time, so they
# are rare and come only later in a soak.
_LONG_PAUSES = (1.1, 1.1, 2.0)
_FIRST_WITH_LONG_PAUSES = 30
# These are lengths in elements. An ordinary frame has at most _ORDINARY.
_ORDINARY = 2**16
_LARGE = range(2**16, 2**18)
# A huge frame is more than the kernel's buffers hold. One scenario in _HUGE_EVERY has one.
_HUGE, _HUGE_EVERY = range(5 * 2**18, 6 * 2**18), 11


@dataclass
class _Exchange:
    """The steps of the join, of a round, or of a `send` with its `recv`."""

    calls: list[Step]
    routes: list[Route]
    length: int = 0
    # These faults and sleeps come before the calls.
    trouble: list[Step] = field(default_factory=list)


def real_scenario(random: Random, number: int) -> Scenario:
    """Return a random scenario. `number` is its place in a soak, and spaces out the costly ones."""
    size = random.choices([1, 2, 3, 4, 5, 12], [1, 10, 12, 6, 2, 1])[0]
    workers = random.sample(range(1, size), size - 1)
    joins: list[Step] = [Join(only(worker)) for worker in workers]
    exchanges = [_Exchange(joins, [(worker, 0) for worker in workers])]
    is_long = random.random() < 0.03
    for _ in range(300 if is_long else random.randint(1, 10)):
        values = Values(random.randrange(9) if is_long else random_length(random, _ORDINARY))
        if random.random() < 0.15:
            values = replace(values, pattern=random.choice(["edges", "edges", "zeros"]))
        if random.random() < 0.1:
            values = replace(values, seed=1)
        route = _route(random, size) if size > 1 and not is_long and random.random() < 0.4 else None
        # A repeated exchange may meet a stale buffer, and puts frames back to back.
        for _ in range(1 if is_long else random.choice([1, 1, 1, 2, 3])):
            exchanges.append(_exchange(size, values, route))
    if size > 1:
        _add_trouble(random, exchanges, size, number)
    steps = (step for exchange in exchanges for step in exchange.trouble + exchange.calls)
    return (NewWorld(size, None), *steps)


def _route(random: Random, size: int) -> Route:
    worker = random.randrange(1, size)
    return (worker, 0) if random.random() < 0.55 else (0, worker)


def _exchange(size: int, values: Values, route: Route | None) -> _Exchange:
    if route:
        sender, receiver = route
        return _Exchange([send(*route, values), recv(receiver, sender)], [route], values.length)
    routes = [route for worker in range(1, size) for route in ((worker, 0), (0, worker))]
    return _Exchange([Call(range(size), "allreduce", values)], routes, values.length)


def _add_trouble(random: Random, exchanges: list[_Exchange], size: int, number: int) -> None:
    def add(exchange: _Exchange, kind: FaultKind, seconds: float = 0) -> None:
        fault = _fault(random, kind, exchange, seconds)
        exchange.trouble.append(replace(fault, is_in_rank=exchange is exchanges[0]))

    chance, is_huge = random.random(), number % _HUGE_EVERY == 2
    if is_huge or (size <= 5 and random.random() < 0.25):
        # A large last frame is still on its way when its sender closes, or when a fault strikes.
        route = _route(random, size) if chance > 0.55 or (is_huge and size > 2) else None
        exchanges.append(
            _exchange(size, Values(random.choice(_HUGE if is_huge else _LARGE)), route)
        )
        # The writer's buffer fills only if the reader stalls.
        add(exchanges[-1], "stall", 0.03)
    if chance < 0.15:
        # One worker has another length in the last round.
        length, odd_one = random_length(random, _ORDINARY), random.randrange(1, size)
        odd = random.choice([other for other in (0, 1, length // 2, length + 1) if other != length])
        exchanges.append(_exchange(size, Values(length), None))
        lengths = (odd if rank == odd_one else length for rank in range(size))
        exchanges[-1].calls = [
            allreduce(rank, Values(own_length)) for rank, own_length in enumerate(lengths)
        ]
    elif chance < 0.6:
        # A fatal fault mostly comes last, since the steps after it are never reached.
        add(
            exchanges[-1] if random.random() < 0.7 else random.choice(exchanges),
            random.choice(FATAL_FAULTS),
        )
    for _ in range(random.randint(0, 6)):
        if random.random() < 0.1:
            late = Sleep(only(random.randrange(size)), random.randint(5, 25) / 1000)
            random.choice(exchanges[1:]).trouble.append(late)
        else:
            add(random.choice(exchanges), random.choice(_TEMPORARY_FAULTS))
    if random.random() < 0.02 and number >= _FIRST_WITH_LONG_PAUSES:
        pauses: list[FaultKind] = ["stall", "partition", "stop"]
        add(random.choice(exchanges), random.choice(pauses), random.choice(_LONG_PAUSES))


def _fault(random: Random, kind: FaultKind, exchange: _Exchange, seconds: float) -> Fault:
    route, size = random.choice(exchange.routes), frame_bytes(exchange.length)
    # A fault strikes before the message, in its count, in its first values, at its last byte, or
    # anywhere.
    offsets = [0, random.randrange(4), random.randrange(12), size - 1, random.randrange(size)]
    offset, is_upward = random.choice(offsets) % size, route[1] == 0
    if kind in FATAL_FAULTS and (is_upward or exchange.length in _LARGE) and random.random() < 0.5:
        # The reader has all or most of the values, and may have stored some.
        offset = size if is_upward else size - 1
    elif seconds:
        offset = min(offset, size // 16)
    fault = Fault(*route, offset, kind)
    match kind:
        case "chop":
            return replace(fault, number=random.choice([1, 1, 2, 3, 5, 7]))
        case "throttle":
            return replace(fault, number=min(size // PIECES + 1, 2**14))
        case "delay":
            return replace(fault, seconds=random.randint(1, 3) / 1000)
        case "kill":
            return replace(fault, number=random.choice(route))
        case "reset" | "cut":
            return fault
    fault = replace(fault, seconds=seconds or random.randint(5, 25) / 1000)
    return replace(fault, number=random.choice(route)) if kind == "stop" else fault
