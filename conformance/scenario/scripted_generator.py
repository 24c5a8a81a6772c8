"""Random scenarios for one port among scripted peers.

A *conversation* uses a random subset of the vocabulary. A mixture of everything would hide the
faults that need one thing to pile up, or to be absent. Chance seldom makes the extremes of that, so
each of the other functions here is a shape of its own, whose details are random.
"""

import itertools
from random import Random
from typing import get_args

from conformance.network.buffers import BEYOND_SMALL_BUFFERS
from conformance.scenario.author import CHANGES, Author
from conformance.scenario.lengths import other_length, random_length
from conformance.scenario.steps import (
    End,
    Ending,
    Join,
    NewWorld,
    Read,
    Scenario,
    Values,
    Wait,
    frame_bytes,
    only,
    writes,
)

VERBS = ("send", "recv", "allreduce")
# Calls with a peer index that is out of range.
REFUSED = ("bad send", "bad recv")
# Each has one worker more than a likely size of a table, a batch or a pool.
CROWDS = (10, 18, 34, 66)
# Before a streak's calls comes nothing, all of their frames, or a reader that stalls. In a tide the
# backlog doubles again and again, while a few calls take from it.
LEAD_INS = ("nothing", "backlog", "stall", "tide")
# After them comes one call with another length, or no call. A round may instead meet a mismatch,
# because only the port or only one peer changes its length.
ENDINGS = ("another length", "nothing", "own mismatch", "peer's mismatch")
# An echo's last call meets the length before it again: in a peer's frame or the port's own buffer,
# while the other side has gone back to the first length, or in a frame that is cut short.
ECHOES = ("peer's mismatch", "own mismatch", "torn recv", "torn allreduce")
_NEGATIVE_ZERO = 0x80000000
# Enough to fill one peer's buffers, and to go on.
_EFFORT_OF_A_STALL = 200


def scripted_scenario(random: Random, role: str, effort: int) -> Scenario:
    """Of any quick shape. `effort` is about its steps, with a long array counting as many."""
    shapes = ["conversation"] * 9 + ["streak"] * 4 + ["dribble", "desertion", "departure"]
    shapes += ["echo", "zeros"]
    if role == "coordinator":
        shapes += ["crowd", "crowd", "odd one", "pair", "pair", "rejoin"]
    size = random.choice([size for size in CROWDS if size <= max(effort // 3, CROWDS[0])])
    match random.choice(shapes):
        case "crowd":
            return crowd(random, random.choice(CHANGES), size, effort)
        case "odd one":
            return odd_one(random, random.choice(CHANGES), size)
        case "pair":
            return pair(random, random.choice(CHANGES), random.choice(CHANGES))
        case "rejoin":
            return rejoin(random)
        case "desertion":
            verb, ending = random.choice(["send", "allreduce"]), random.choice(get_args(Ending))
            return desertion(random, role, verb, random.randrange(3), ending)
        case "departure":
            verb = random.choice([*VERBS, *REFUSED])
            return departure(random, role, random.choice(get_args(Ending)), verb)
        case "echo":
            return echo(random, role, random.choice(VERBS), random.choice(ECHOES))
        case "zeros":
            return zeros(random, role, random_length(random, 5_000))
        case "dribble":
            return dribble(random, role, random.choice(VERBS[1:]), random_length(random, 300_000))
        case "streak":
            length = random.choice(
                [0, 1, random_length(random, 300), random_length(random, 20_000)]
            )
            turns = max(effort * 2_000 // (2_000 + length), 2)
            verb, lead_in = random.choice([*VERBS, *VERBS, *REFUSED]), random.choice(LEAD_INS)
            return streak(random, role, verb, length, turns, lead_in, random.choice(ENDINGS))
    return conversation(random, role, effort)


def conversation(random: Random, role: str, effort: int) -> Scenario:
    author = Author(random, effort)
    for _ in range(random.choice([0, 0, 0, 0, 0, 0, 1, 2])):
        earlier_role = random.choice([role, role, "coordinator", "worker"])
        has_bad_rank = earlier_role == "coordinator" and random.random() < 0.5
        author.begin(earlier_role, random.randint(2, 5), has_bad_rank=has_bad_rank)
        for _ in range(0 if has_bad_rank else random.randint(1, 2)):
            author.act()
        author.end()
    sizes = [2, 2, 3, 3, 3, 4, 4, 5, 6, *(size for size in CROWDS if size <= effort // 6)]
    author.begin(role, random.choice(sizes))
    for _ in range(random.randint(2, 8)):
        author.act()
    return _finished(author, random, role)


def crowd(random: Random, change: str, size: int, effort: int) -> Scenario:
    """All workers but one make the same change of state. Then calls meet that one."""
    author = _author_of(random, effort, change)
    author.begin("coordinator", size)
    spared = random.choice([1, size - 1])
    author.change(change, [peer for peer in author.peers if peer != spared])
    author.add(Wait())
    if random.random() < 0.5:
        author.bad_call(spared, Values(3), random.random() < 0.5)
    for verb in random.sample(["send", "recv", "recv"], 3):
        author.every_call[verb](spared, Values(random.choice([3, *author.lengths])), False)
        author.add(Wait())
    if change == "stalls":
        # A short frame may take a quick path, past the writers that are blocked.
        author.every_call["send"](spared, Values(70_001), False)
        author.add(Wait())
    return _finished(author, random, "coordinator")


def odd_one(random: Random, change: str, size: int) -> Scenario:
    """One worker changes its state. Then calls meet all the others."""
    author = _author_of(random, _EFFORT_OF_A_STALL, change)
    author.begin("coordinator", size)
    odd = random.choice([1, size - 1])
    author.change(change, [odd])
    author.changes = []
    if random.random() < 0.5:
        author.bad_call(odd, Values(3), random.random() < 0.5)
    for verb in ("send", "recv"):
        author.add(Wait())
        for peer in set(author.peers) - {odd}:
            author.every_call[verb](peer, Values(3), True)
    return _finished(author, random, "coordinator")


def pair(random: Random, first: str, second: str) -> Scenario:
    """Two workers each change their state, and little else happens before the end."""
    author = _author_of(random, 2 * _EFFORT_OF_A_STALL, first, second)
    author.bursts = False
    author.begin("coordinator", random.choice([3, 4]))
    for change, peer in zip(author.changes, random.sample(author.peers, 2), strict=True):
        author.change(change, [peer])
        author.add(Wait())
    return _finished(author, random, "coordinator", checks=0.5)


def rejoin(random: Random) -> Scenario:
    """A join fails after the other workers have said more than their ranks. Then another works."""
    author, size = _author_of(random, 30), random.randint(3, 5)
    author.add(NewWorld(size, 0))
    *innocents, offender = random.sample(range(1, size), size - 1)
    for worker in innocents:
        author.add(Join(only(worker), up_to=random.choice([0, 0, 2])))
        author.add(writes(worker, Values(3), up_to=random.choice([None, 2, 6])))
    author.add(Wait())
    author.add(Join(only(offender), announces=random.choice([0, size])))
    return _finished(author, random, "coordinator", checks=0)


def desertion(random: Random, role: str, verb: str, place: int, ending: Ending) -> Scenario:
    """A peer leaves while a call is blocked in a write to it, and the others have read theirs."""
    author = _author_of(random, 30)
    author.splits, author.changes = False, ["stalls"]
    author.begin(role, 3)
    peer, author.changes = author.peers[place % len(author.peers)], []
    author.add(Read(only(peer), "stops reading"))
    author.every_call[verb](peer, Values(BEYOND_SMALL_BUFFERS), True)
    author.add(End(only(peer), ending))
    return _finished(author, random, role)


def departure(random: Random, role: str, ending: Ending, verb: str) -> Scenario:
    """A peer leaves, and its frames are still unread. One kind of call meets that, and a round."""
    author = _author_of(random, 30)
    peer, values = _leave_frames(author, random, role, 3, ending)
    # A write in the background may fail only the second time, and unseen by its own call.
    for call in (verb, verb, "allreduce"):
        author.add(Wait())
        author.every_call[call](peer, values, True)
    return _finished(author, random, role, checks=1)


def held_backlog(random: Random, role: str, frames: int, seconds: float) -> Scenario:
    """A peer writes many frames and closes. They are read only after a pause."""
    author = _author_of(random, 30)
    _leave_frames(author, random, role, frames, "closes")
    author.add(Wait(seconds))
    return _finished(author, random, role, checks=1)


def streak(
    random: Random, role: str, verb: str, length: int, turns: int, lead_in: str, ending: str
) -> Scenario:
    """The same call again and again, and then what a port in its stride does not expect."""
    author = _author_of(random, 2 * turns + _EFFORT_OF_A_STALL)
    author.splits, author.changes = False, ["stalls"] if lead_in == "stall" else []
    author.calls = [author.every_call["send"]]
    author.begin(role, 3 if turns < 100 else 2)
    call, peer, values = author.every_call[verb], random.choice(author.peers), Values(length)
    peers = author.peers if lead_in == "nothing" and verb != "allreduce" else [peer]
    if lead_in == "stall":
        author.change(author.changes.pop(), [peer])
    if lead_in == "backlog" and verb != "send":
        author.add(writes(peer, *[values] * turns))
        author.add(Wait())
    for power in range(3, turns.bit_length()) if lead_in == "tide" and verb != "send" else ():
        author.add(writes(peer, *[values] * (2 ** (power - 1) + 4)))
        author.add(Wait())
        for _ in range(3):
            call(peer, values, True)
    is_ahead = turns > 40 or lead_in == "stall" or random.random() < 0.5
    for turn in range(turns):
        call(peers[turn % len(peers)], values, is_ahead)
    if verb == "allreduce" and ending.endswith("mismatch"):
        author.mismatch(values, is_own=ending == "own mismatch")
    elif ending == "nothing":
        # With a stalled reader, a close is what finds the frames still in the port's hands.
        if lead_in != "stall":
            author.add(Wait())
    else:
        call(peer, Values(other_length(random, length)), is_ahead)
        author.check_everything()
    author.end()
    return author.scenario


def echo(random: Random, role: str, verb: str, last: str) -> Scenario:
    """A round, a call of another length, and a failure that what is left of those two may hide."""
    author = _author_of(random, 30)
    author.splits = False
    author.begin(role, 2)
    first = Values(random.choice([3, 1_025, 4_099]))
    [peer], second = author.peers, Values(first.length + random.choice([1, 1_030]))
    author.every_call["allreduce"](peer, first, True)
    author.every_call[verb](peer, second, True)
    if last.startswith("torn"):
        author.add(writes(peer, second, up_to=random.randrange(4, frame_bytes(second.length))))
        author.add(End(only(peer), "closes"))
        author.call_only(last.removeprefix("torn "), peer, second)
    else:
        own, peers = (second, first) if last == "own mismatch" else (first, second)
        author.add(writes(peer, peers))
        author.call_only("allreduce", peer, own)
    author.end()
    return author.scenario


def zeros(random: Random, role: str, length: int) -> Scenario:
    """Rounds in which each rank has only +0 or only -0, which a port may take for no data."""
    author = _author_of(random, 30)
    author.splits = False
    author.begin(role, 3)
    signs = (Values(length, "zeros"), Values(length, literal=(_NEGATIVE_ZERO,) * length))
    for own, *others in itertools.product(signs, repeat=1 + len(author.peers)):
        for peer, values in zip(author.peers, others, strict=True):
            author.add(writes(peer, values))
        author.call_only("allreduce", author.peers[0], own)
    author.end()
    return author.scenario


def dribble(random: Random, role: str, verb: str, length: int) -> Scenario:
    """At several places in one frame, some bytes come one by one."""
    author = _author_of(random, 0)
    author.begin(role, 2)
    [peer], size = author.peers, frame_bytes(length)
    author.call_only(verb, peer, Values(length))
    starts = (1, random.randrange(size), 2**12, 2**14, 2**16, 2**18, size // 2, size - 6)
    cuts = sorted({start + more for start in starts for more in range(7)})
    frames = [Values(length)]
    for cut in (cut for cut in cuts if 0 < cut < size):
        author.add(writes(peer, *frames, up_to=cut))
        frames = []
    return _finished(author, random, role, checks=1)


def slow_motion(random: Random, role: str, pauses: list[float], *, are_in_calls: bool) -> Scenario:
    """Each slow path is taken, and then every call is made between each two pauses.

    A timer may be left over from a slow path, may add up, or may go wrong only the second time.
    """
    author = _author_of(random, _EFFORT_OF_A_STALL)
    troubles = [change for change in CHANGES if change != "leaves"]
    author.splits, author.bursts, author.changes = True, False, troubles
    author.begin(role, 3)
    author.lengths, author.changes = [3, random_length(random, 20_000)], []
    for change in random.sample(troubles, len(troubles)):
        author.change(change, [random.choice(author.peers)])
        author.resume_reading()
    author.check_everything()
    for number, seconds in enumerate([*pauses, 0]):
        author.bad_call(0, Values(3), number % 2 == 0)
        for verb in ("send", *random.sample(VERBS[1:], 2)):
            author.lateness = seconds if are_in_calls and verb == VERBS[1 + number % 2] else 0
            for peer in author.peers[:1] if verb == "allreduce" else author.peers:
                author.every_call[verb](peer, Values(random.choice(author.lengths)), False)
        if seconds and not are_in_calls:
            # One peer pauses inside a count, and then inside the values, after a long frame.
            peer, cut = random.choice(author.peers), (2, 7)[number % 2]
            author.add(writes(peer, Values(70_001), Values(259), up_to=cut))
            author.every_call["recv"](peer, Values(0), True)
            author.add(Wait(seconds))
            author.every_call["recv"](peer, Values(0), True)
    author.end()
    return author.scenario


def _author_of(random: Random, effort: int, *changes: str) -> Author:
    """With only these changes of state, and no mismatch of its own."""
    author = Author(random, effort)
    author.changes, author.spoils = list(changes), False
    return author


def _leave_frames(
    author: Author, random: Random, role: str, frames: int, ending: Ending
) -> tuple[int, Values]:
    """Begin a world in which one peer writes short frames and leaves. Return it and its frame."""
    author.splits = False
    author.begin(role, 3)
    peer, values = random.choice(author.peers), Values(random.choice([1, 3, 5]))
    author.add(writes(peer, *[values] * frames))
    author.add(Wait())
    author.add(End(only(peer), ending))
    return peer, values


def _finished(author: Author, random: Random, role: str, checks: float = 0.65) -> Scenario:
    """What a world leaves behind shows either in its own last calls, or in the next world."""
    if random.random() >= checks:
        author.end()
        author.begin(role, 2)
    author.check_everything()
    author.end()
    return author.scenario
