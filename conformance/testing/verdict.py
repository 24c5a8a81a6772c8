"""From the ranks' outcomes to the caller's: their values, a failure, a skip or an xfail."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from pickle import loads
from typing import Any, NoReturn

import pytest

from conformance.testing import internals, measuring, report
from conformance.testing.failure import RankFailure
from conformance.testing.outcome import RankEnding, RankReport

_FAILURES = {RankEnding.FAILED, RankEnding.DIED, RankEnding.STILL_RUNNING}
# Each excuses the ranks that then lose their peer. The earliest here wins.
_WAYS_OUT = (RankEnding.REJECTED, RankEnding.XFAILED, RankEnding.SKIPPED)


def is_failure(ranks: Sequence[RankReport]) -> bool:
    endings = {rank.outcome.ending for rank in ranks}
    is_unexcused = RankEnding.LOST_PEER in endings and endings.isdisjoint(_WAYS_OUT)
    return is_unexcused or not endings.isdisjoint(_FAILURES)


def conclude(ranks: Sequence[RankReport], timeout: float) -> list[Any]:
    __tracebackhide__ = True
    for rank in ranks:
        measuring.add_to_current(rank.records.covered)
    _show_warnings(ranks)
    if is_failure(ranks):
        first = report.in_order_of_blame(ranks)[0]
        text = f"{report.headline(ranks, timeout)}\n\n{report.sections(ranks)}"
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
