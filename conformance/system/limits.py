"""Checks the host's limits on descriptors, threads and memory.

A case that runs into a limit gives no verdict on the port. A task is a process or a thread.
"""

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
# A runtime and the suite need this many descriptors besides a world's connections.
SPARE_DESCRIPTORS = 64
# This many tasks are enough for a few ranks of a threaded runtime such as a JVM.
SPARE_TASKS = 96
_SPARE_MEMORY = 2**29
# Counting a user's threads is slow, and a limit this high is out of a run's reach.
_AMPLE_TASKS = 10_000
_CGROUP = Path("/sys/fs/cgroup")


class HostLimitError(NoVerdictError):
    """The host's limits are too low for a case or a run."""


@functools.cache
def descriptor_limit() -> int:
    """Raise the limit on open files as far as is useful, and return it.

    macOS starts with a limit of 256. Adapters inherit the raised limit.
    """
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
    """Describe a limit on tasks that an adapter may have reached, or return None."""
    for name, (limit, used) in _task_limits().items():
        if limit - used < SPARE_TASKS:
            return f"the host's limit of {limit} processes and threads ({name}) is too low"
    return None


def limit_that_caused(error: Exception) -> str | None:
    """Describe the host's limit that may have caused `error`, or return None."""
    if isinstance(error, HostLimitError):
        return str(error)
    if isinstance(error, OSError) and error.errno == errno.EMFILE:
        return _too_few_descriptors()
    return task_shortage()


def has_room_for_another_world(connections: int) -> bool:
    """True if another world would leave enough tasks, descriptors and memory for other cases."""
    tasks = min((limit - used for limit, used in _task_limits().values()), default=math.inf)
    return (
        tasks > 3 * SPARE_TASKS
        and psutil.Process().num_fds() + connections + SPARE_DESCRIPTORS < descriptor_limit()
        and _available_memory() > _SPARE_MEMORY
    )


def _available_memory() -> int:
    available: int = psutil.virtual_memory().available
    # In a container, psutil reports the whole machine's memory, so read the cgroup too. Only
    # anonymous memory counts as used, since the kernel evicts cached files when needed.
    with suppress(OSError, ValueError, KeyError):
        most = int((_CGROUP / "memory.max").read_text())
        used = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))
        return min(available, most - int(used["anon"]))
    return available


def _too_few_descriptors() -> str:
    return f"the host's limit of {descriptor_limit()} open files (ulimit -n) is too low"


def _task_limits() -> dict[str, tuple[int, int]]:
    """Map the name of each limit on tasks that applies to its value and its current use."""
    limits = {}
    limit = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    if 0 <= limit < _AMPLE_TASKS and os.getuid():
        infos = (process.info for process in psutil.process_iter(["uids", "num_threads"]))
        owned = [info for info in infos if info["uids"] and info["uids"].real == os.getuid()]
        # Only Linux counts threads against this limit.
        used = sum(info["num_threads"] or 1 for info in owned) if psutil.LINUX else len(owned)
        limits["ulimit -u"] = limit, used
    with suppress(OSError, ValueError):
        most, current = (int((_CGROUP / name).read_text()) for name in ("pids.max", "pids.current"))
        limits["the container's pids.max"] = most, current
    return limits
