"""The host's limits. A case that meets one gives no verdict on the port."""

import errno
import functools
import math
import os
import resource
from contextlib import suppress
from pathlib import Path

import psutil

from conformance.model.errors import NoVerdictError
from conformance.spec.rules import MAX_WORLD_SIZE

_WANTED_DESCRIPTORS = 4096
# What a runtime and the suite have open, besides the connections of a world.
SPARE_DESCRIPTORS = 64
# A few ranks of a runtime such as a JVM, each with its own threads.
SPARE_TASKS = 96
_SPARE_MEMORY = 2**29
# Counting a user's threads is slow, and a limit this high is out of a run's reach.
_AMPLE_TASKS = 10_000
_CGROUP = Path("/sys/fs/cgroup")


class HostLimitError(NoVerdictError):
    pass


@functools.cache
def descriptor_limit() -> int:
    """Raised as far as is useful, since macOS starts with 256. Adapters inherit the change."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_DESCRIPTORS if hard < 0 else min(_WANTED_DESCRIPTORS, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return max(soft, wanted)


def require_descriptors(count: int) -> None:
    if count + SPARE_DESCRIPTORS > descriptor_limit():
        raise HostLimitError(_too_few_descriptors())


def require_descriptors_for_whole_run() -> None:
    needed = MAX_WORLD_SIZE + SPARE_DESCRIPTORS
    if needed > descriptor_limit():
        raise HostLimitError(f"{_too_few_descriptors()}: a whole run needs {needed}")


def task_shortage() -> str | None:
    """The limit on processes and threads, if it is so near that an adapter may have met it."""
    for name, (limit, used) in _task_limits().items():
        if limit - used < SPARE_TASKS:
            return f"the host's limit of {limit} processes and threads ({name}) is too low"
    return None


def limit_behind(error: Exception) -> str | None:
    if isinstance(error, HostLimitError):
        return str(error)
    if isinstance(error, OSError) and error.errno == errno.EMFILE:
        return _too_few_descriptors()
    return task_shortage()


def has_room_for_another_world(connections: int) -> bool:
    """With enough to spare for the cases that run beside it."""
    tasks = min((limit - used for limit, used in _task_limits().values()), default=math.inf)
    return (
        tasks > 3 * SPARE_TASKS
        and psutil.Process().num_fds() + connections + SPARE_DESCRIPTORS < descriptor_limit()
        and _available_memory() > _SPARE_MEMORY
    )


def _available_memory() -> int:
    available: int = psutil.virtual_memory().available
    # In a container, the figure above is the whole machine's. Cached files make way when needed.
    with suppress(OSError, ValueError, KeyError):
        most = int((_CGROUP / "memory.max").read_text())
        used = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))
        return min(available, most - int(used["anon"]))
    return available


def _too_few_descriptors() -> str:
    return f"the host's limit of {descriptor_limit()} open files (ulimit -n) is too low"


def _task_limits() -> dict[str, tuple[int, int]]:
    """Each limit that applies, and how much of it is in use."""
    limits = {}
    limit = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    if 0 <= limit < _AMPLE_TASKS and os.getuid():
        everyones = (it.info for it in psutil.process_iter(["uids", "num_threads"]))
        ours = [it for it in everyones if it["uids"] and it["uids"].real == os.getuid()]
        # Only Linux counts threads against this limit.
        used = sum(it["num_threads"] or 1 for it in ours) if psutil.LINUX else len(ours)
        limits["ulimit -u"] = limit, used
    with suppress(OSError, ValueError):
        most, current = (int((_CGROUP / it).read_text()) for it in ("pids.max", "pids.current"))
        limits["the container's pids.max"] = most, current
    return limits
