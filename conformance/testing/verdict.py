"""Turns the ranks' outcomes into the caller's result: values, a skip, an xfail or a failure.

The report of a failure has a headline, and then a section for each rank in order of blame.
"""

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
# These endings are not failures, and they excuse a rank that then loses its peer. If ranks end in
# several of these ways, the first in this table decides. The values are the words for the report.
_EXCUSES = {
    RankEnding.REJECTED: "rejected the example",
    RankEnding.XFAILED: "xfailed",
    RankEnding.SKIPPED: "skipped",
}
# A rank with a lower level comes earlier in the report.
_BLAME = {
    RankEnding.FAILED: 0,
    RankEnding.DIED: 0,
    RankEnding.STILL_RUNNING: 1,
    RankEnding.LOST_PEER: 2,
}


def is_failure(ranks: Sequence[RankReport]) -> bool:
    endings = {rank.outcome.ending for rank in ranks}
    is_unexcused = RankEnding.LOST_PEER in endings and endings.isdisjoint(_EXCUSES)
    return is_unexcused or not endings.isdisjoint(_FAILURES)


def conclude(ranks: Sequence[RankReport], timeout: float) -> list[Any]:
    """Pass on the ranks' coverage and warnings, and then return their values or end the test."""
    __tracebackhide__ = True
    for rank in ranks:
        rank_coverage.add_to_current(rank.records.covered)
    _show_warnings(ranks)
    if is_failure(ranks):
        first = in_order_of_blame(ranks)[0]
        text = f"{_headline(ranks, timeout)}\n\n{sections(ranks)}"
        raise RankFailure(text, first.number, _load_or(first.outcome.payload, None))
    for ending in _EXCUSES:
        for rank in ranks:
            if rank.outcome.ending is ending:
                _end_without_result(ending, rank.outcome.summary)
    return [_value_of(rank) for rank in ranks]


def _end_without_result(ending: RankEnding, reason: str) -> NoReturn:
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
        problem = f"rank {rank.number} returned a value that the caller cannot load: {error!r}"
        raise RankFailure(problem, rank.number) from error


def _show_warnings(ranks: Sequence[RankReport]) -> None:
    """Show each distinct warning once. The ranks have already applied the filters."""
    for warning in dict.fromkeys(shown for rank in ranks for shown in rank.records.warnings):
        category, message = _load_or(warning.category, UserWarning), warning.text
        with suppress(Exception):
            message = category(warning.text)
        warnings.showwarning(message, category, warning.file, warning.line)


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
            # A rank inside the transport is only waiting for another rank, so it comes later.
            return level, outcome.is_in_transport, rank.number
        # Failures and deaths go by time. The rest go by rank, which puts rank 0 first among the
        # ranks that lost a peer: it is the only peer of the others.
        return level, outcome.time if level == 0 else 0, rank.number

    return sorted(ranks, key=blame)


def _headline(ranks: Sequence[RankReport], timeout: float) -> str:
    first, size = in_order_of_blame(ranks)[0], len(ranks)
    if first.outcome.ending is RankEnding.STILL_RUNNING:
        running = [rank.number for rank in ranks if rank.outcome.ending is RankEnding.STILL_RUNNING]
        allowed = f"{round(timeout, 2):g} s"
        return f"timed out after {allowed}, with {_name_ranks(running)} of {size} running"
    if first.outcome.ending is RankEnding.LOST_PEER:
        gone = [
            peer.number
            for peer in (ranks[:1] if first.number else ranks[1:])
            if peer.outcome.ending is RankEnding.RETURNED and peer.outcome.time < first.outcome.time
        ]
        if gone:
            return (
                f"{_name_ranks(gone)} of {size} had returned "
                f"when rank {first.number} {first.outcome.summary}"
            )
    return f"rank {first.number} of {size} {first.outcome.summary}"


def sections(ranks: Sequence[RankReport]) -> str:
    blocks: list[str] = []
    first_rank_by_traceback: dict[str, int] = {}
    for rank in in_order_of_blame(ranks):
        outcome = rank.outcome
        summary = outcome.summary
        if verb := _EXCUSES.get(outcome.ending):
            summary = f"{verb}: {summary}" if summary else verb
        lines = [f"--- rank {rank.number} {summary}"]
        if outcome.short_traceback:
            first = first_rank_by_traceback.setdefault(outcome.short_traceback, rank.number)
            # Only the leading rank gets its full traceback.
            text = outcome.short_traceback if blocks else outcome.traceback
            repeated = f"The traceback is the same as in rank {first}."
            lines.append(text.strip("\n") if first == rank.number else repeated)
        if rank.output:
            lines.append(f"Output of rank {rank.number}:")
            lines += [f"  {line}" for line in rank.output.splitlines()]
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def _name_ranks(numbers: Sequence[int]) -> str:
    return f"rank{'s' if len(numbers) > 1 else ''} {', '.join(map(str, numbers))}"
