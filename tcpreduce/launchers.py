"""Reads the rank, world size and address that torchrun, mpirun or Slurm put in the environment."""

from collections.abc import Mapping
from typing import NamedTuple

from tcpreduce.address import format_address
from tcpreduce.errors import TransportError


class Variables(NamedTuple):
    """The names of the two variables that a launcher sets."""

    rank: str
    size: str


_PLAIN = Variables("RANK", "WORLD_SIZE")
_OPEN_MPI = Variables("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
_PMI = Variables("PMI_RANK", "PMI_SIZE")
_SLURM_STEP = Variables("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
_SLURM_JOB = Variables("SLURM_PROCID", "SLURM_NTASKS")
# Slurm is last, because the other launchers often run inside its jobs and inherit its variables.
_IN_ORDER = (_PLAIN, _OPEN_MPI, _PMI, _SLURM_STEP, _SLURM_JOB)
# Slurm reserves the step ids from here up for batch scripts, interactive shells and the like.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_SRUN_ADVICE = "start it with srun, or set RANK=0 and WORLD_SIZE=1 to run it alone"
# torchrun's own store listens on MASTER_PORT, and second jobs often use the ports next to it.
_PORT_OFFSET = 1000


def find_rank_and_size(environ: Mapping[str, str]) -> tuple[int, int]:
    """Return the rank and world size. Raise if the variables are missing or contradictory."""
    chosen = _first_pair(environ)
    rank, size = _number(environ, chosen.rank), _number(environ, chosen.size)
    if chosen in (_SLURM_STEP, _SLURM_JOB):
        is_alone = size == 1 or _optional_number(environ, "SLURM_STEP_ID") >= _FIRST_SPECIAL_STEP
        if is_alone and (tasks := _optional_number(environ, "SLURM_NTASKS")) > 1:
            raise TransportError(
                f"Slurm started only this process, in a job of SLURM_NTASKS={tasks}; {_SRUN_ADVICE}"
            )
    if names := _find_contradiction(environ, chosen, rank, size):
        raise TransportError(
            f"{describe(environ)}, but that contradicts {_settings(environ, *names)}; "
            "unset the variables that are stale"
        )
    return rank, size


def may_lack_srun(environ: Mapping[str, str]) -> bool:
    """True if this looks like a Slurm batch script run without srun. It may be a real rank 0."""
    return (
        _first_pair(environ) == _SLURM_JOB
        and not _was_started_by_srun(environ)
        and _optional_number(environ, "SLURM_NTASKS") > 1
    )


def describe(environ: Mapping[str, str]) -> str:
    """Say which variables gave the rank and world size, and warn if srun may be missing."""
    source = f"the rank and world size come from {_settings(environ, *_first_pair(environ))}"
    if may_lack_srun(environ):
        return (
            f"{source}, but SLURM_STEP_ID is not set, so this may be the only process; "
            f"{_SRUN_ADVICE}"
        )
    return source


def _find_contradiction(
    environ: Mapping[str, str], chosen: Variables, rank: int, size: int
) -> tuple[str, ...]:
    """Return the names of variables that show a larger world, or another rank in this world."""
    if _optional_number(environ, "LOCAL_WORLD_SIZE") > size:
        return ("LOCAL_WORLD_SIZE",)
    if chosen == _PLAIN and environ.get("TORCHELASTIC_RUN_ID"):
        return ()  # torchrun numbers its own processes, whichever launcher started it.
    slurm = _SLURM_STEP if environ.get(_SLURM_STEP.size) else _SLURM_JOB
    others = [_PLAIN, _OPEN_MPI]
    # srun may repeat its own variables under the names of PMI.
    if [environ.get(name) for name in _PMI] != [environ.get(name) for name in slurm]:
        others.append(_PMI)
    # Ranks may inherit Slurm's variables from the shell of task 0, or from the helper that mpirun
    # starts on each machine. Inherited values cannot contradict a world of several ranks.
    is_inherited = chosen in (_OPEN_MPI, _PMI) or _optional_number(environ, slurm.rank) == 0
    if _was_started_by_srun(environ) and not (is_inherited and size > 1):
        others.append(slurm)
    for other in others:
        other_rank, other_size = (
            _optional_number(environ, other.rank),
            _optional_number(environ, other.size),
        )
        # A smaller world is normal: one launcher may start another on each machine.
        is_larger = other_size > size or other_rank >= size
        has_another_rank = other_size == size and other_rank not in (-1, rank)
        if other != chosen and (is_larger or has_another_rank):
            return other
    return ()


def _was_started_by_srun(environ: Mapping[str, str]) -> bool:
    """True inside an srun step. Elsewhere, SLURM_NTASKS counts tasks allocated, not started."""
    return (
        0 <= _optional_number(environ, "SLURM_STEP_ID") < _FIRST_SPECIAL_STEP
        or _optional_number(environ, _SLURM_STEP.size) > 1
        or _optional_number(environ, _SLURM_STEP.rank) > 0
    )


def find_address(environ: Mapping[str, str]) -> str:
    if address := environ.get("TCPREDUCE_ADDR"):
        return address
    if (host := environ.get("MASTER_ADDR")) and environ.get("MASTER_PORT"):
        port = _number(environ, "MASTER_PORT")
        port += _PORT_OFFSET if port + _PORT_OFFSET <= 65535 else -_PORT_OFFSET
        return format_address(host.strip("[]"), port)
    raise TransportError(
        "found no coordinator address in the environment; set TCPREDUCE_ADDR to a HOST:PORT "
        "on the machine of rank 0"
    )


def _first_pair(environ: Mapping[str, str]) -> Variables:
    for pair in _IN_ORDER:
        if environ.get(pair.rank) and environ.get(pair.size):
            return pair
    expected = ", ".join("/".join(pair) for pair in _IN_ORDER)
    raise TransportError(
        "found no rank and world size in the environment; start the program with torchrun, "
        f"mpirun or srun, or set one of these pairs: {expected}"
    )


def _settings(environ: Mapping[str, str], *names: str) -> str:
    return " and ".join(f"{name}={environ[name]}" for name in names if environ.get(name))


def _optional_number(environ: Mapping[str, str], name: str) -> int:
    """Return an optional variable's value, or -1 if it is unset or not a number."""
    text = environ.get(name, "").strip()
    return int(text) if text.isdecimal() else -1


def _number(environ: Mapping[str, str], name: str) -> int:
    try:
        return int(environ[name])
    except ValueError:
        raise TransportError(f"{name} must be an integer, got {environ[name]!r}") from None
