"""The text of a failure: the ranks in order of blame, each with its traceback and output."""

from collections.abc import Sequence

from conformance.testing.outcome import RankEnding, RankReport

_BLAME = {
    RankEnding.FAILED: 0,
    RankEnding.DIED: 0,
    RankEnding.STILL_RUNNING: 1,
    RankEnding.LOST_PEER: 2,
}
_WITHOUT_A_RESULT = {
    RankEnding.SKIPPED: "skipped",
    RankEnding.XFAILED: "xfailed",
    RankEnding.REJECTED: "rejected the example",
}


def in_order_of_blame(ranks: Sequence[RankReport]) -> list[RankReport]:
    def blame(rank: RankReport) -> tuple[int, float, int]:
        outcome = rank.outcome
        level = _BLAME.get(outcome.ending, len(_BLAME))
        if outcome.ending is RankEnding.STILL_RUNNING:
            # A rank inside the transport is only waiting for one that is not.
            return level, outcome.is_in_transport, rank.number
        # Among those that lost a peer, rank 0 is first: it is the only peer of the others.
        return level, outcome.time if level == 0 else 0, rank.number

    return sorted(ranks, key=blame)


def headline(ranks: Sequence[RankReport], timeout: float) -> str:
    first, size = in_order_of_blame(ranks)[0], len(ranks)
    if first.outcome.ending is RankEnding.STILL_RUNNING:
        running = [it.number for it in ranks if it.outcome.ending is RankEnding.STILL_RUNNING]
        return f"timed out after {round(timeout, 2):g} s, with {_list(running)} of {size} running"
    if first.outcome.ending is RankEnding.LOST_PEER:
        gone = [
            peer.number
            for peer in (ranks[:1] if first.number else ranks[1:])
            if peer.outcome.ending is RankEnding.RETURNED and peer.outcome.time < first.outcome.time
        ]
        if gone:
            return (
                f"{_list(gone)} of {size} had returned "
                f"when rank {first.number} {first.outcome.summary}"
            )
    return f"rank {first.number} of {size} {first.outcome.summary}"


def sections(ranks: Sequence[RankReport]) -> str:
    blocks: list[str] = []
    first_with: dict[str, int] = {}
    for rank in in_order_of_blame(ranks):
        outcome = rank.outcome
        summary = outcome.summary
        if verb := _WITHOUT_A_RESULT.get(outcome.ending):
            summary = f"{verb}: {summary}" if summary else verb
        lines = [f"--- rank {rank.number} {summary}"]
        if outcome.short_traceback:
            twin = first_with.setdefault(outcome.short_traceback, rank.number)
            text = outcome.short_traceback if blocks else outcome.traceback
            lines.append(text.strip("\n") if twin == rank.number else f"As in rank {twin}.")
        if rank.output:
            lines.append(f"Output of rank {rank.number}:")
            lines += [f"  {line}" for line in rank.output.splitlines()]
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def _list(numbers: Sequence[int]) -> str:
    return f"rank{'s' if len(numbers) > 1 else ''} {', '.join(map(str, numbers))}"
