"""Generates random scenarios for one port among scripted peers.

Each public function but `scripted_scenario` makes one *shape* of scenario, with random details. A
`conversation` is the general shape. It uses only a random subset of the calls and changes, since a
mixture of everything would hide the bugs that need one thing to pile up or to be absent. The other
shapes are extremes that chance would seldom produce.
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
from conformance.spec.arrays import SIGN

VERBS = ("send", "recv", "allreduce")
# These calls have a peer index that is out of range.
REFUSED = ("bad send", "bad recv")
# Each of these worlds has one worker more than a likely size of a table, a batch or a pool.
CROWDS = (10, 18, 34, 66)
# Before a streak, nothing happens, a peer writes all of its frames, or a peer stops reading. In a
# "tide" the backlog doubles again and again, while a few calls read from it.
LEAD_INS = ("nothing", "backlog", "stall", "tide")
# After a streak comes one call with another length, or no call. A round may instead meet a
# mismatch, in which only the port or only one peer changes its length.
ENDINGS = ("another length", "nothing", "own mismatch", "peer's mismatch")
# These are the ways in which `echo` ends. In a mismatch, the side that is named uses the longer
# length, and the other side the shorter. A torn frame has the longer length, and is cut short.
ECHOES = ("peer's mismatch", "own mismatch", "torn recv", "torn allreduce")
# This effort is enough to fill one peer's buffers, with some left for other steps.
_EFFORT_OF_A_STALL = 200


def scripted_scenario(random: Random, role: str, effort: int) -> Scenario:
    """Return a scenario of a random shape without long pauses, of roughly `effort` steps."""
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
    """Random changes of state and calls follow one another, sometimes after earlier worlds."""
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
    """All workers but one make the same change of state. Then the port calls the remaining one."""
    author = _author_of(random, effort, change)
    author.begin("coordinator", size)
    spared = random.choice([1, size - 1])
    author.change(change, [peer for peer in author.peers if peer != spared])
    author.add(Wait())
    if random.random() < 0.5:
        author.bad_call(Values(3), is_send=random.random() < 0.5)
    for verb in random.sample(["send", "recv", "recv"], 3):
        author.call(verb, spared, Values(random.choice([3, *author.lengths])))
        author.add(Wait())
    if change == "stalls":
        # A short frame may take a fast path around the blocked writers, so send a long one too.
        author.call("send", spared, Values(70_001))
        author.add(Wait())
    return _finished(author, random, "coordinator")


def odd_one(random: Random, change: str, size: int) -> Scenario:
    """One worker changes its state. Then the port calls all the others."""
    author = _author_of(random, _EFFORT_OF_A_STALL, change)
    author.begin("coordinator", size)
    odd = random.choice([1, size - 1])
    author.change(change, [odd])
    author.changes = []
    if random.random() < 0.5:
        author.bad_call(Values(3), is_send=random.random() < 0.5)
    for verb in ("send", "recv"):
        author.add(Wait())
        for peer in set(author.peers) - {odd}:
            author.call(verb, peer, Values(3), is_ahead=True)
    return _finished(author, random, "coordinator")


def pair(random: Random, first: str, second: str) -> Scenario:
    """Two workers each change their state once. Only the final checks follow."""
    author = _author_of(random, 2 * _EFFORT_OF_A_STALL, first, second)
    author.makes_bursts = False
    author.begin("coordinator", random.choice([3, 4]))
    for change, peer in zip(author.changes, random.sample(author.peers, 2), strict=True):
        author.change(change, [peer])
        author.add(Wait())
    return _finished(author, random, "coordinator", same_world_chance=0.5)


def rejoin(random: Random) -> Scenario:
    """A join fails after some workers have written frames. A new join follows."""
    author, size = _author_of(random, 30), random.randint(3, 5)
    author.add(NewWorld(size, 0))
    *innocents, offender = random.sample(range(1, size), size - 1)
    for worker in innocents:
        author.add(Join(only(worker), up_to=random.choice([0, 0, 2])))
        author.add(writes(worker, Values(3), up_to=random.choice([None, 2, 6])))
    author.add(Wait())
    author.add(Join(only(offender), announces=random.choice([0, size])))
    return _finished(author, random, "coordinator", same_world_chance=0)


def desertion(random: Random, role: str, verb: str, place: int, ending: Ending) -> Scenario:
    """A peer stops reading, and leaves while a call is blocked in a write to it."""
    # The change is named only so that the world gets small buffers.
    author = _begun_without_splits(random, role, 3, "stalls")
    author.changes = []
    peer = author.peers[place % len(author.peers)]
    author.add(Read(only(peer), "stops reading"))
    author.call(verb, peer, Values(BEYOND_SMALL_BUFFERS), is_ahead=True)
    author.add(End(only(peer), ending))
    return _finished(author, random, role)


def departure(random: Random, role: str, ending: Ending, verb: str) -> Scenario:
    """A peer leaves with its frames unread. The port then makes one call twice, and a round."""
    author = _begun_without_splits(random, role, 3)
    peer, values = _leave_frames(author, random, 3, ending)
    # A write to a dead peer may fail only the second time. If the port writes in the background, a
    # later call then gets the error.
    for call in (verb, verb, "allreduce"):
        author.add(Wait())
        author.call(call, peer, values, is_ahead=True)
    return _finished(author, random, role, same_world_chance=1)


def held_backlog(random: Random, role: str, frames: int, seconds: float) -> Scenario:
    """A peer writes many frames and closes. The port reads the frames only after a pause."""
    author = _begun_without_splits(random, role, 3)
    _leave_frames(author, random, frames, "closes")
    author.add(Wait(seconds))
    return _finished(author, random, role, same_world_chance=1)


def streak(
    random: Random, role: str, verb: str, length: int, turns: int, lead_in: str, ending: str
) -> Scenario:
    """The port makes the same call many times, and then meets something different."""
    changes = ["stalls"] if lead_in == "stall" else []
    size, effort = 3 if turns < 100 else 2, 2 * turns + _EFFORT_OF_A_STALL
    author = _begun_without_splits(random, role, size, *changes, effort=effort)
    # This makes the stall fill the peer's buffers with a `send`, and never with a round.
    author.verbs = ["send"]
    peer, values = random.choice(author.peers), Values(length)
    peers = author.peers if lead_in == "nothing" and verb != "allreduce" else [peer]
    if lead_in == "stall":
        author.changes = []
        author.change("stalls", [peer])
    if lead_in == "backlog" and verb != "send":
        author.add(writes(peer, *[values] * turns))
        author.add(Wait())
    if lead_in == "tide" and verb != "send":
        for power in range(3, turns.bit_length()):
            author.add(writes(peer, *[values] * (2 ** (power - 1) + 4)))
            author.add(Wait())
            for _ in range(3):
                author.call(verb, peer, values, is_ahead=True)
    is_ahead = turns > 40 or lead_in == "stall" or random.random() < 0.5
    for turn in range(turns):
        author.call(verb, peers[turn % len(peers)], values, is_ahead=is_ahead)
    if verb == "allreduce" and ending.endswith("mismatch"):
        author.mismatch(values, is_own=ending == "own mismatch")
    elif ending == "nothing":
        # With a stalled reader there is no wait, so that the close comes while the port still holds
        # frames.
        if lead_in != "stall":
            author.add(Wait())
    else:
        author.call(verb, peer, Values(other_length(random, length)), is_ahead=is_ahead)
        author.check_everything()
    return author.finish()


def echo(random: Random, role: str, verb: str, last: str) -> Scenario:
    """A round and a longer call succeed. Then a call that reuses their lengths must fail.

    A port may miss that failure if it trusts a length or values left over from the earlier calls.
    """
    author = _begun_without_splits(random, role, 2)
    first = Values(random.choice([3, 1_025, 4_099]))
    [peer], second = author.peers, Values(first.length + random.choice([1, 1_030]))
    author.call("allreduce", peer, first, is_ahead=True)
    author.call(verb, peer, second, is_ahead=True)
    if last.startswith("torn"):
        author.add(writes(peer, second, up_to=random.randrange(4, frame_bytes(second.length))))
        author.add(End(only(peer), "closes"))
        author.call_only(last.removeprefix("torn "), peer, second)
    else:
        of_port, of_peer = (second, first) if last == "own mismatch" else (first, second)
        author.add(writes(peer, of_peer))
        author.call_only("allreduce", peer, of_port)
    return author.finish()


def zeros(random: Random, role: str, length: int) -> Scenario:
    """In each round, each rank has only +0 or only -0, which a port may mistake for no data."""
    author = _begun_without_splits(random, role, 3)
    signs = (Values(length, "zeros"), Values(length, literal=(SIGN,) * length))
    for own, *others in itertools.product(signs, repeat=1 + len(author.peers)):
        for peer, values in zip(author.peers, others, strict=True):
            author.add(writes(peer, values))
        author.call_only("allreduce", author.peers[0], own)
    return author.finish()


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
    return _finished(author, random, role, same_world_chance=1)


def slow_motion(random: Random, role: str, pauses: list[float], *, are_in_calls: bool) -> Scenario:
    """The peers go through every change of state except leaving. Then long pauses follow.

    The port makes every kind of call for each pause. With `are_in_calls`, one call waits through
    the pause. Otherwise the pause comes between two calls.

    This finds a timer that a slow path leaves running, that adds up over calls, or that goes wrong
    only the second time.
    """
    changes = [change for change in CHANGES if change != "leaves"]
    author = _author_of(random, _EFFORT_OF_A_STALL, *changes)
    author.splits_frames, author.makes_bursts = True, False
    author.begin(role, 3)
    author.lengths, author.changes = [3, random_length(random, 20_000)], []
    for change in random.sample(changes, len(changes)):
        author.change(change, [random.choice(author.peers)])
        author.resume_reading()
    author.check_everything()
    for number, seconds in enumerate([*pauses, 0]):
        author.bad_call(Values(3), is_send=number % 2 == 0)
        for verb in ("send", *random.sample(VERBS[1:], 2)):
            author.next_pause = seconds if are_in_calls and verb == VERBS[1 + number % 2] else 0
            for peer in author.peers[:1] if verb == "allreduce" else author.peers:
                author.call(verb, peer, Values(random.choice(author.lengths)))
        if seconds and not are_in_calls:
            # After a long frame, a peer pauses inside a count or, every other time, inside the
            # values.
            peer, cut = random.choice(author.peers), (2, 7)[number % 2]
            author.add(writes(peer, Values(70_001), Values(259), up_to=cut))
            author.call("recv", peer, Values(0), is_ahead=True)
            author.add(Wait(seconds))
            author.call("recv", peer, Values(0), is_ahead=True)
    return author.finish()


def _author_of(random: Random, effort: int, *changes: str) -> Author:
    """Return an author that makes only these changes of state, and no mismatch unless asked."""
    author = Author(random, effort)
    author.changes, author.makes_mismatches = list(changes), False
    return author


def _begun_without_splits(
    random: Random, role: str, size: int, *changes: str, effort: int = 30
) -> Author:
    """Return an author that has begun a world, and that does not split ranks or frames."""
    author = _author_of(random, effort, *changes)
    author.splits_frames = False
    author.begin(role, size)
    return author


def _leave_frames(
    author: Author, random: Random, frames: int, ending: Ending
) -> tuple[int, Values]:
    """Let one peer write short frames and leave. Return the peer and the frames' values."""
    peer, values = random.choice(author.peers), Values(random.choice([1, 3, 5]))
    author.add(writes(peer, *[values] * frames))
    author.add(Wait())
    author.add(End(only(peer), ending))
    return peer, values


def _finished(
    author: Author, random: Random, role: str, same_world_chance: float = 0.65
) -> Scenario:
    """End the scenario with calls that check for harm, in this world or else in a new one."""
    if random.random() >= same_world_chance:
        author.end()
        author.begin(role, 2)
    author.check_everything()
    return author.finish()
