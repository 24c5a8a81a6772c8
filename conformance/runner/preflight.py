"""Checks that an adapter starts and answers `hello`, before any case runs.

A broken adapter then gives one clear error, and not a failure of every case.
"""

import errno
import re
import shlex
from collections.abc import Callable
from dataclasses import replace

from conformance.diagnosis.causes.adapter import ADAPTER
from conformance.harness.rank import PROTOCOL_VERSION, START_FACTOR, AdapterCall, Rank
from conformance.harness.world import World
from conformance.model.ending import ProcessEnding
from conformance.model.errors import NoVerdictError
from conformance.model.implementation import Implementation
from conformance.model.violation import ViolationError

_GREETING = re.compile(r"(\d+)(?: (.*))?", re.DOTALL)
_HELLO_HINT = f"the reply to `hello {PROTOCOL_VERSION}` is the line `@ok {PROTOCOL_VERSION} NAME`"
_START_HINTS: dict[int | None, str] = {
    errno.ENOENT: "check the path (a program in this folder needs ./) and a script's #! line",
    errno.EACCES: "make it executable (chmod +x), or put its interpreter first",
    errno.ENOEXEC: "give a script a #! line, or put its interpreter first",
}
_HEAD_START_SECONDS = 1.0


def preflight(
    implementation: Implementation,
    timeout: float,
    on_bad_end: Callable[[ProcessEnding], None] = lambda ending: None,
) -> str:
    """Return the name that the adapter gives itself, or raise NoVerdictError."""
    with World(implementation, "world", timeout) as world:
        world.on_bad_end = lambda ending: on_bad_end(replace(ending, origin="hello"))
        greeting = _launch(world).hello()
        try:
            name = _check_greeting(world, greeting)
        except ViolationError as error:
            diagnosis = ADAPTER.first(error.violation)
            hint = diagnosis.text if diagnosis else _HELLO_HINT
            if error.violation.kind == "crash":
                hint = f"it must serve requests until its input ends; {_HELLO_HINT}"
            raise _failure(implementation, greeting, str(error), hint) from None
        process = greeting.rank.process
        process.find_family()
        if not greeting.rank.pending:
            world.pool.release(process)
    return name


def require_start(implementation: Implementation, timeout: float) -> str:
    """Check only that the adapter starts. Under `--debug` it may not reply without a debugger."""
    with World(implementation, "world", timeout) as world:
        _launch(world)
    return "under --debug"


def _launch(world: World) -> Rank:
    try:
        return world.launch("the adapter", world.implementation)
    except OSError as error:
        cause = f"cannot start `{shlex.join(world.implementation.command)}`: {error.strerror}"
        raise NoVerdictError(cause, _START_HINTS.get(error.errno, "")) from None


def _check_greeting(world: World, greeting: AdapterCall) -> str:
    if not world.loop.pause(_HEAD_START_SECONDS, until=greeting.has_replied):
        _wait_beside_a_twin(world, greeting)
    reply = greeting.wait()
    if reply.status == "error" and (name := world.implementation.python):
        greeting.rank.drain()
        hint = f"the module is looked for in {world.implementation.folder}, then on Python's path"
        log = greeting.rank.process.log.excerpt()
        raise NoVerdictError(f"cannot load {name}: {reply.text}", hint, log)
    match = _GREETING.fullmatch(reply.text) if reply.status == "ok" else None
    if match is None:
        raise _failure(
            world.implementation,
            greeting,
            f"it replied `{reply.as_event(greeting.rank.name)}`",
            _HELLO_HINT,
        )
    if match[1] != str(PROTOCOL_VERSION):
        cause = f"it speaks adapter protocol {match[1]}, but the suite speaks {PROTOCOL_VERSION}"
        raise _failure(world.implementation, greeting, cause, _HELLO_HINT)
    # A second request catches an adapter that exits after one line, or replies twice. The cases
    # check the content of the reply.
    closing = greeting.rank.close()
    world.loop.pause(_HEAD_START_SECONDS, until=closing.has_replied)
    greeting.rank.check_health()
    return match[2] or ""


def _wait_beside_a_twin(world: World, greeting: AdapterCall) -> None:
    """Wait for a late reply to `hello`, or raise an error that says why none came.

    A second copy of the adapter, the twin, gets `hello` and then the end of its input. Once the
    twin has exited, the adapter has had time to start. Exiting also flushes the twin's output,
    which shows whether the reply is only stuck in a buffer.
    """
    loop = world.loop
    twin = world.launch("its twin", world.implementation)
    twin_greeting = twin.hello()
    twin.detach()
    twin.process.close_input()
    started = loop.wait(
        lambda: greeting.reply or twin.process.exit_status() is not None, START_FACTOR
    )
    if started and loop.wait(lambda: greeting.reply):
        return
    twin.drain()
    diagnosis = ADAPTER.first(greeting.hang())
    if twin_greeting.reply:
        cause = "it replied only once its input was closed"
        hint = "read one line at a time, and flush standard output after every reply"
    elif diagnosis:
        cause = diagnosis.text
        hint = f"{_HELLO_HINT}, alone on its line, with no byte-order mark, and flushed"
    elif greeting.rank.process.log.size or twin.process.log.size:
        cause = "it printed no line that starts with @ok, @error or @unsupported"
        hint = f"{_HELLO_HINT}, on standard output and flushed"
    else:
        cause = f"it printed nothing in {loop.waited:.0f} s"
        hint = f"{_HELLO_HINT}, flushed; if it is only slow to start, raise --timeout"
    raise _failure(world.implementation, greeting, cause, hint, twin.process.log.excerpt())


def _failure(
    implementation: Implementation,
    greeting: AdapterCall,
    cause: str,
    hint: str,
    other_log: str = "",
) -> NoVerdictError:
    greeting.rank.drain()
    log = greeting.rank.process.log.excerpt() or other_log
    return NoVerdictError(
        f"the adapter of {implementation.name} failed `hello`: {cause}", hint, log
    )
