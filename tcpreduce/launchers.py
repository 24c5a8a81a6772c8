"""What torchrun, mpirun and Slurm tell a process through its environment."""

from collections.abc import Mapping

from tcpreduce.address import format_address
from tcpreduce.errors import TransportError

# Slurm is last: the others are often started inside its jobs, and inherit its variables.
_RANK_AND_SIZE = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
# torchrun's own store listens on MASTER_PORT, and the ports next to it are where people put
# a second job.
_PORT_OFFSET = 1000


def find_rank_and_size(environ: Mapping[str, str]) -> tuple[int, int]:
    for rank, size in _RANK_AND_SIZE:
        if environ.get(rank) and environ.get(size):
            return _number(environ, rank), _number(environ, size)
    expected = ", ".join("/".join(pair) for pair in _RANK_AND_SIZE)
    raise TransportError(
        "found no rank and world size in the environment; start the program with torchrun, "
        f"mpirun or srun, or set one of these pairs: {expected}"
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


def _number(environ: Mapping[str, str], name: str) -> int:
    try:
        return int(environ[name])
    except ValueError:
        raise TransportError(f"{name} must be an integer, got {environ[name]!r}") from None
