"""Prepares the worlds of a packet capture for the reports: table rows and a timeline picture.

It also has the phrases for counts and lists that `decode` and `probe` use in their messages.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from conformance.model.capture import CapturedWorld, Round

SHOWN_WORLDS = 20
DRAWN_ROUNDS = 24
MEMBER_COLUMNS = ["rank", "address", "joined", "left", "slowest in", "kept others waiting"]
ROUND_COLUMNS = ["round", "kind", "length", "start", "took", "waited for"]

# A bar before it is scaled: its rank, start time, end time, kind and label.
_Span = tuple[int, float, float, str, str]


def duration(seconds: float) -> str:
    return f"{seconds:.3f} s" if abs(seconds) >= 1 else f"{1000 * seconds:.2f} ms"


def count_of(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def first_few(items: Sequence[object], most: int = 8) -> str:
    shown = ", ".join(map(str, items[:most]))
    return f"{shown}, ..." if len(items) > most else shown


def ranks_in_words(ranks: Sequence[int]) -> str:
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {first_few(ranks)}"


def title(world: CapturedWorld) -> str:
    ranks, rounds = count_of(len(world.members), "rank"), count_of(world.round_count, "round")
    return f"port {world.port}: {ranks}, {rounds}"


def waiting_words(world: CapturedWorld) -> str | None:
    slowest = max(world.members, key=lambda member: member.wait_caused)
    if not slowest.wait_caused:
        return None
    # With one worker, the capture does not show when rank 0 began to wait, so this is an upper
    # bound.
    bound = "up to " if len(world.members) == 2 and slowest.rank > 0 else ""
    rounds = f"{slowest.rounds_slowest:,} of {count_of(world.round_count, 'round')}"
    wait = f"{bound}{duration(slowest.wait_caused)}"
    return f"rank {slowest.rank} kept the others waiting longest: {wait}, in {rounds}"


def member_rows(world: CapturedWorld) -> list[list[str]]:
    return [
        [
            str(member.rank),
            member.address,
            _moment(member.joined),
            _moment(member.left),
            count_of(member.rounds_slowest, "round"),
            duration(member.wait_caused),
        ]
        for member in world.members
    ]


def round_rows(world: CapturedWorld, most: int | None = None) -> list[list[str]]:
    """Return a table row for each round, or for the first and last rounds if there are over `most`.

    A row of "..." stands for each gap in the round numbers.
    """
    rounds = world.rounds
    if most is not None and len(rounds) > most:
        rounds = [*rounds[: most // 2], *rounds[-(most // 2) :]]
    rows, previous = [], 0
    for round_ in rounds:
        if skipped := round_.number - previous - 1:
            rows.append(["...", f"{skipped:,} more", "", "", "", ""])
        lengths = sorted(
            {frame.length for frame in [*round_.sent.values(), *round_.answers.values()]}
        )
        length = ", ".join(map(str, [round_.length] if round_.kind == "broadcast" else lengths[:3]))
        waited = f"rank {round_.slowest}, {duration(round_.wait)}"
        took = duration(round_.end - round_.start)
        rows.append([str(round_.number), round_.kind, length, _moment(round_.start), took, waited])
        previous = round_.number
    return rows


@dataclass(frozen=True)
class Bar:
    """An interval on one rank's lane of the timeline."""

    # `left` and `width` are percentages of the lane's width.
    left: float
    width: float
    # The kind is a CSS class: sends, gets, waits, late, joins or trouble.
    kind: str
    label: str


@dataclass(frozen=True)
class Picture:
    """A timeline with a lane of bars for each rank. capture.html.jinja draws it."""

    caption: str
    lanes: dict[int, list[Bar]]
    # The times at the left edge, the middle and the right edge.
    ticks: list[str]


def picture(world: CapturedWorld) -> Picture:
    rounds = _rounds_to_draw(world)
    spans = [span for round_ in rounds for span in _spans_of(round_)]
    for member in world.members:
        if member.joined is not None and not (rounds and rounds[0].number > 1):
            spans.append((member.rank, member.joined, member.joined, "joins", "joins"))
    if (time := world.trouble_time) is not None:
        spans += [(rank, time, time, "trouble", "goes wrong") for rank in world.trouble_ranks]
    start, end = min(span[1] for span in spans), max(span[2] for span in spans)
    scale = 99.5 / (end - start or 1)
    lanes: dict[int, list[Bar]] = {member.rank: [] for member in world.members}
    for rank, first, last, kind, label in spans:
        width = max(0.4, (last - first) * scale)
        when = f"{label}, at {_moment(first)}"
        if last > first:
            when += f" for {duration(last - first)}"
        lanes[rank].append(Bar(round((first - start) * scale, 2), round(width, 2), kind, when))
    return Picture(
        _caption(rounds), lanes, [_moment(tick) for tick in (start, (start + end) / 2, end)]
    )


def _caption(rounds: list[Round]) -> str:
    if len(rounds) > 1:
        return f"Rounds {rounds[0].number} to {rounds[-1].number}"
    return f"Round {rounds[0].number}" if rounds else "The join"


def _spans_of(round_: Round) -> list[_Span]:
    name = f"round {round_.number}"
    waits, frames = [], []
    for rank, frame in round_.sent.items():
        until = round_.answers[rank].start if rank in round_.answers else round_.end + round_.wait
        waits.append((rank, frame.end, max(until, frame.end), "waits", f"{name}: waits"))
        frames.append((rank, frame.start, frame.end, "sends", f"{name}: sends {frame.length}"))
    for rank, frame in round_.answers.items():
        label = f"{name}: {frame.length} from rank 0 to rank {rank}"
        frames.append((0, frame.start, frame.end, "sends", label))
        frames.append((rank, frame.start, frame.end, "gets", label))
    if round_.kind == "unfinished":
        until = round_.end + round_.wait
    elif round_.slowest:
        until = round_.sent[round_.slowest].start
    else:
        until = min(frame.start for frame in round_.answers.values())
    late = (round_.slowest, until - round_.wait, until, "late", f"{name}: keeps the others waiting")
    return [*waits, late, *frames]


def _rounds_to_draw(world: CapturedWorld) -> list[Round]:
    """Return the rounds that lead up to the first trouble or, without trouble, the longest wait."""
    rounds, time = world.rounds, world.trouble_time
    if time is None:
        focus = max(range(len(rounds)), key=lambda index: rounds[index].wait, default=0)
    else:
        focus = sum(round_.start <= time for round_ in rounds) - 1
    end = max(focus + 2, DRAWN_ROUNDS)
    return rounds[:end][-DRAWN_ROUNDS:]


def _moment(time: float | None) -> str:
    return "-" if time is None else f"{time:.4f} s"
