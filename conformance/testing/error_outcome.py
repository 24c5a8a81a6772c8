"""Turns an exception in a rank into that rank's outcome, with a traceback in pytest's style."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress

import pytest

from conformance.testing import internals
from conformance.testing.messages import Outcome, RankEnding
from conformance.testing.pickling import pack_error
from conformance.testing.preferences import Preferences
from conformance.testing.stacks import OUR_FOLDER, TRANSPORT_FOLDER
from tcpreduce import PeerClosedError


def outcome_of(error: BaseException, time: float, preferences: Preferences) -> Outcome:
    if isinstance(error, pytest.xfail.Exception):
        return Outcome(RankEnding.XFAILED, time, error.msg or "")
    if isinstance(error, pytest.skip.Exception) or _is_a(error, "unittest", "SkipTest"):
        return Outcome(RankEnding.SKIPPED, time, str(error))
    if _is_a(error, "hypothesis.errors", "UnsatisfiedAssumption"):
        return Outcome(RankEnding.REJECTED, time)
    headline = _headline(error)
    if any(isinstance(link, PeerClosedError) for link in _chain(error)):
        ending, summary = RankEnding.LOST_PEER, f"lost its peer: {headline}"
    elif isinstance(error, SystemExit):
        ending, summary = RankEnding.FAILED, f"exited early, by sys.exit({error.code!r})"
    else:
        ending, summary = RankEnding.FAILED, f"failed: {headline}"
    long = _render(error, preferences.traceback_style, preferences.shows_locals)
    short = _render(error, "short", shows_locals=False)
    return Outcome(ending, time, summary, long, short, pack_error(error))


def _is_a(error: BaseException, module: str, name: str) -> bool:
    """True if the error is a `module.name`. This does not import the module."""
    return isinstance(error, getattr(sys.modules.get(module), name, ()))


def _chain(error: BaseException) -> Iterator[BaseException]:
    """Yield the exception, its causes and contexts, and the members of any group among them."""
    pending, seen = [error], set()
    while pending:
        if id(link := pending.pop()) not in seen:
            seen.add(id(link))
            yield link
            pending += [cause for cause in (link.__cause__, link.__context__) if cause is not None]
            if isinstance(link, BaseExceptionGroup):
                pending += link.exceptions


def _headline(error: BaseException) -> str:
    name = type(error).__name__
    # Unlike `str`, this survives a broken `__str__`.
    text = str(traceback.TracebackException.from_exception(error, limit=0)).strip()
    text = text.partition("\n")[0]
    if isinstance(error, AssertionError) and text.startswith("assert "):
        return text
    return f"{name}: {text}" if text else name


def _render(error: BaseException, style: str, shows_locals: bool) -> str:
    if style != "native":
        hidden = [OUR_FOLDER] if style == "long" else [OUR_FOLDER, TRANSPORT_FOLDER]
        # pytest reads source files, and the rank may have run out of descriptors or memory.
        with suppress(Exception):
            shown = internals.format_traceback(error, style, shows_locals, hidden)
            return shown or "".join(traceback.format_exception(type(error), error, None))
    return "".join(traceback.format_exception(error))
