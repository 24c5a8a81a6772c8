"""What torchrun, mpirun and Slurm tell a process through its environment."""

from collections.abc import Mapping

from tcpreduce.address import format_address
from tcpreduce.errors import TransportError

_SLURM = ("SLURM_PROCID", "SLURM_NTASKS")
# Slurm is last: the others are often started inside its jobs, and inherit its variables.
_RANK_AND_SIZE = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    _SLURM,
)
# torchrun's own store listens on MASTER_PORT, and the ports next to it are where people put
# a second job.
_PORT_OFFSET = 1000


def find_rank_and_size(environ: Mapping[str, str]) -> tuple[int, int]:
    rank, size = _first_pair(environ)
    return _number(environ, rank), _number(environ, size)


def find_doubt(environ: Mapping[str, str]) -> str | None:
    """A reason to think that the world is not the one that the user started."""
    chosen = _first_pair(environ)
    rank, size = find_rank_and_size(environ)
    if chosen == _SLURM and size > 1 and rank == 0 and not environ.get("SLURM_STEP_ID"):
        return "SLURM_STEP_ID is not set, so this may be the only process; start it with srun"
    for pair in _RANK_AND_SIZE:
        # -1 for what is unset: half a pair is evidence too.
        other_rank, other_size = (
            int(text) if (text := environ.get(name, "")).isdecimal() else -1 for name in pair
        )
        # A smaller world is normal: one launcher may start another on each machine.
        is_larger = other_size > size or other_rank >= size
        # Everything that a batch script starts inherits its SLURM_PROCID of 0.
        is_inherited = pair == _SLURM and other_rank == 0
        has_another_rank = other_size == size and other_rank not in (-1, rank) and not is_inherited
        if is_larger or has_another_rank:
            return f"that contradicts {_settings(environ, *pair)}; unset those that are stale"
    return None


def describe(environ: Mapping[str, str]) -> str:
    """Where the rank and world size came from, and any doubt about them."""
    source = f"the rank and world size come from {_settings(environ, *_first_pair(environ))}"
    return f"{source}, but {doubt}" if (doubt := find_doubt(environ)) else source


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


def _first_pair(environ: Mapping[str, str]) -> tuple[str, str]:
    for rank, size in _RANK_AND_SIZE:
        if environ.get(rank) and environ.get(size):
            return rank, size
    expected = ", ".join("/".join(pair) for pair in _RANK_AND_SIZE)
    raise TransportError(
        "found no rank and world size in the environment; start the program with torchrun, "
        f"mpirun or srun, or set one of these pairs: {expected}"
    )


def _settings(environ: Mapping[str, str], *names: str) -> str:
    return " and ".join(f"{name}={environ[name]}" for name in names if environ.get(name))


def _number(environ: Mapping[str, str], name: str) -> int:
    try:
        return int(environ[name])
    except ValueError:
        raise TransportError(f"{name} must be an integer, got {environ[name]!r}") from None
