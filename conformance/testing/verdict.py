"""From the ranks' outcomes to the caller's: their values, a failure, a skip or an xfail."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from pickle import loads
from typing import Any, NoReturn

import pytest

from conformance.testing import internals, rank_coverage
from conformance.testing.failure import RankFailure
from conformance.testing.messages import RankEnding, RankReport

_FAILURES = {RankEnding.FAILED, RankEnding.DIED, RankEnding.STILL_RUNNING}
# Each excuses the ranks that then lose their peer. The earliest here wins.
_WAYS_OUT = (RankEnding.REJECTED, RankEnding.XFAILED, RankEnding.SKIPPED)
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


def is_failure(ranks: Sequence[RankReport]) -> bool:
    endings = {rank.outcome.ending for rank in ranks}
    is_unexcused = RankEnding.LOST_PEER in endings and endings.isdisjoint(_WAYS_OUT)
    return is_unexcused or not endings.isdisjoint(_FAILURES)


def conclude(ranks: Sequence[RankReport], timeout: float) -> list[Any]:
    __tracebackhide__ = True
    for rank in ranks:
        rank_coverage.add_to_current(rank.records.covered)
    _show_warnings(ranks)
    if is_failure(ranks):
        first = in_order_of_blame(ranks)[0]
        text = f"{headline(ranks, timeout)}\n\n{sections(ranks)}"
        raise RankFailure(text, first.number, _load_or(first.outcome.payload, None))
    for ending in _WAYS_OUT:
        for rank in ranks:
            if rank.outcome.ending is ending:
                _leave(ending, rank.outcome.summary)
    return [_value_of(rank) for rank in ranks]


def _leave(ending: RankEnding, reason: str) -> NoReturn:
    __tracebackhide__ = True
    if ending is RankEnding.REJECTED:
        import hypothesis

        hypothesis.reject()
    if ending is RankEnding.XFAILED:
        pytest.xfail(reason)
    internals.skip(reason)


def _value_of(rank: RankReport) -> Any:
    __tracebackhide__ = True
    try:
        return loads(rank.outcome.payload or b"")
    except Exception as error:
        problem = f"rank {rank.number} returned a value that the parent cannot load: {error!r}"
        raise RankFailure(problem, rank.number) from error


def _show_warnings(ranks: Sequence[RankReport]) -> None:
    """Each once. They have already passed the filters."""
    for it in dict.fromkeys(shown for rank in ranks for shown in rank.records.warnings):
        category, message = _load_or(it.category, UserWarning), it.text
        with suppress(Exception):
            message = category(it.text)
        warnings.showwarning(message, category, it.file, it.line)


def _load_or(packed: bytes | None, default: Any) -> Any:
    try:
        return loads(packed or b"")
    except Exception:
        return default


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
