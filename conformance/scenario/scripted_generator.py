"""Random scenarios for one port among scripted peers, in three shapes.

A *conversation* uses a random subset of the vocabulary. A mixture of everything would hide the
faults that need one thing to pile up, or to be absent. Chance seldom makes the extremes of that, so
they are shapes of their own. In a *crowd* nearly all peers are in one state, and in a *streak* one
call is made alone.
"""

from random import Random

from conformance.scenario.author import Author
from conformance.scenario.lengths import other_length, random_length
from conformance.scenario.steps import Scenario, Values, Wait

VERBS = ("send", "recv", "allreduce")
# Each has one worker more than a likely size of a table, a batch or a pool.
CROWDS = (10, 18, 34, 66)


def scripted_scenario(random: Random, role: str, effort: int) -> Scenario:
    """Of any shape. `effort` is about its number of steps, with a long array counting as many."""
    shape = random.random()
    if shape < 0.2 and role == "coordinator":
        size = random.choice([size for size in CROWDS if size <= max(effort // 3, CROWDS[0])])
        return crowd(random, random.randrange(100), size, effort)
    if shape < 0.4:
        length = random.choice([0, 1, random_length(random, 300), random_length(random, 20_000)])
        turns = max(effort * 2_000 // (2_000 + length), 2)
        return streak(random, role, random.choice(VERBS), length, turns)
    return conversation(random, role, effort)


def conversation(random: Random, role: str, effort: int, pause: float = 0) -> Scenario:
    """With a `pause`, its last world stands still for that long near its end."""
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
    if pause:
        author.pause(pause)
        author.act()
    if pause or random.random() < 0.7:
        author.check_everything()
    author.end()
    return author.scenario


def crowd(random: Random, number: int, size: int, effort: int) -> Scenario:
    """All workers but one make the same change, which `number` picks. Then calls meet that one."""
    author = Author(random, effort)
    change = author.every_change[number % len(author.every_change)]
    author.changes, author.spoils = [change], False
    author.begin("coordinator", size)
    spared = random.choice([1, size - 1])
    author.change(change, [peer for peer in author.peers if peer != spared])
    author.add(Wait())
    for verb in random.sample(["send", "recv", "recv"], 3):
        author.every_call[verb](spared, Values(random.choice([3, *author.lengths])), False)
    author.check_everything()
    author.end()
    return author.scenario


def streak(random: Random, role: str, verb: str, length: int, turns: int) -> Scenario:
    """The same call again and again, and then one that a port in its stride does not expect."""
    author = Author(random, 2 * turns)
    author.changes, author.splits, author.spoils = [], False, False
    author.begin(role, random.choice([2, 3]) if turns < 100 else 2)
    call, peer = author.every_call[verb], random.choice(author.peers)
    is_ahead = turns > 40 or random.random() < 0.5
    for _ in range(turns):
        call(peer, Values(length), is_ahead)
    if verb == "allreduce" and random.random() < 0.7:
        author.mismatch(Values(length))
    elif random.random() < 0.8:
        call(peer, Values(other_length(random, length)), is_ahead)
        author.check_everything()
    author.end()
    return author.scenario
