"""What the reports say of a capture's worlds: the tables, and the geometry of the lanes."""

from collections.abc import Sequence
from dataclasses import dataclass

from conformance.model.capture import CapturedWorld, Round

SHOWN_WORLDS = 20
DRAWN_ROUNDS = 24
MEMBER_COLUMNS = ["rank", "address", "joined", "left", "slowest in", "kept others waiting"]
ROUND_COLUMNS = ["round", "kind", "length", "start", "took", "waited for"]


def duration(seconds: float) -> str:
    return f"{seconds:.3f} s" if abs(seconds) >= 1 else f"{1000 * seconds:.2f} ms"


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def first_few(items: Sequence[object], most: int = 8) -> str:
    return ", ".join(map(str, items[:most])) + ", ..." * (len(items) > most)


def ranks_in_words(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {first_few(ranks)}"


def title(world: CapturedWorld) -> str:
    ranks, rounds = count_of(len(world.members), "rank"), count_of(world.round_count, "round")
    return f"port {world.port}: {ranks}, {rounds}"


def waiting_words(world: CapturedWorld) -> str | None:
    slowest = max(world.members, key=lambda it: it.wait_caused)
    if not slowest.wait_caused:
        return None
    # With one worker, the wire does not show when rank 0 began to wait.
    bound = "up to " * (len(world.members) == 2 and slowest.rank > 0)
    rounds = f"{slowest.rounds_slowest:,} of {count_of(world.round_count, 'round')}"
    wait = f"{bound}{duration(slowest.wait_caused)}"
    return f"rank {slowest.rank} kept the others waiting longest: {wait}, in {rounds}"


def member_rows(world: CapturedWorld) -> list[list[str]]:
    return [
        [
            str(it.rank),
            it.address,
            _moment(it.joined),
            _moment(it.left),
            count_of(it.rounds_slowest, "round"),
            duration(it.wait_caused),
        ]
        for it in world.members
    ]


def round_rows(world: CapturedWorld, most: int | None = None) -> list[list[str]]:
    """The first and the last, with a row for each run of rounds that is left out."""
    rounds = world.rounds
    if most is not None and len(rounds) > most:
        rounds = [*rounds[: most // 2], *rounds[-(most // 2) :]]
    rows, previous = [], 0
    for it in rounds:
        if skipped := it.number - previous - 1:
            rows.append(["...", f"{skipped:,} more", "", "", "", ""])
        lengths = sorted({frame.length for frame in [*it.sent.values(), *it.answers.values()]})
        length = ", ".join(map(str, [it.length] if it.kind == "broadcast" else lengths[:3]))
        waited = f"rank {it.slowest}, {duration(it.wait)}"
        took = duration(it.end - it.start)
        rows.append([str(it.number), it.kind, length, _moment(it.start), took, waited])
        previous = it.number
    return rows


@dataclass(frozen=True)
class Bar:
    # In percent of the lane.
    left: float
    width: float
    # The class that colours it: sends, gets, waits, late, joins or trouble.
    kind: str
    label: str


@dataclass(frozen=True)
class Picture:
    caption: str
    lanes: dict[int, list[Bar]]
    # The times at the left edge, the middle and the right edge.
    ticks: list[str]


def picture(world: CapturedWorld) -> Picture:
    rounds = _worth_drawing(world)
    spans: list[tuple[int, float, float, str, str]] = []
    for it in rounds:
        spans += _spans_of(it)
    for member in world.members:
        if member.joined is not None and not (rounds and rounds[0].number > 1):
            spans.append((member.rank, member.joined, member.joined, "joins", "joins"))
    if (time := world.trouble_time) is not None:
        spans += [(rank, time, time, "trouble", "goes wrong") for rank in world.trouble_ranks]
    start, end = min(it[1] for it in spans), max(it[2] for it in spans)
    scale = 99.5 / (end - start or 1)
    lanes: dict[int, list[Bar]] = {member.rank: [] for member in world.members}
    for rank, first, last, kind, label in spans:
        width = max(0.4, (last - first) * scale)
        when = f"{label}, at {_moment(first)}" + f" for {duration(last - first)}" * (last > first)
        lanes[rank].append(Bar(round((first - start) * scale, 2), round(width, 2), kind, when))
    caption = f"Rounds {rounds[0].number} to {rounds[-1].number}" if rounds[1:] else "The join"
    caption = f"Round {rounds[0].number}" if len(rounds) == 1 else caption
    return Picture(caption, lanes, [f"{it:.4f} s" for it in (start, (start + end) / 2, end)])


def _spans_of(it: Round) -> list[tuple[int, float, float, str, str]]:
    name = f"round {it.number}"
    waits, frames = [], []
    for rank, frame in it.sent.items():
        until = it.answers[rank].start if rank in it.answers else it.end + it.wait
        waits.append((rank, frame.end, max(until, frame.end), "waits", f"{name}: waits"))
        frames.append((rank, frame.start, frame.end, "sends", f"{name}: sends {frame.length}"))
    for rank, frame in it.answers.items():
        label = f"{name}: {frame.length} from rank 0 to rank {rank}"
        frames += [(0, frame.start, frame.end, "sends", label)]
        frames += [(rank, frame.start, frame.end, "gets", label)]
    if it.kind == "unfinished":
        until = it.end + it.wait
    elif it.slowest:
        until = it.sent[it.slowest].start
    else:
        until = min(frame.start for frame in it.answers.values())
    late = (it.slowest, until - it.wait, until, "late", f"{name}: keeps the others waiting")
    return [*waits, late, *frames]


def _worth_drawing(world: CapturedWorld) -> list[Round]:
    """Those that lead up to the trouble or, without any, to the longest wait."""
    rounds, time = world.rounds, world.trouble_time
    if time is None:
        focus = max(range(len(rounds)), key=lambda index: rounds[index].wait, default=0)
    else:
        focus = sum(it.start <= time for it in rounds) - 1
    end = max(focus + 2, DRAWN_ROUNDS)
    return rounds[:end][-DRAWN_ROUNDS:]


def _moment(time: float | None) -> str:
    return "-" if time is None else f"{time:.4f} s"
