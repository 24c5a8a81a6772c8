"""Time the reference beside the original, gloo and Open MPI. See docs/performance.md."""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from conformance.cli.bench import add_measuring_options, check_timings_file, write_timings
from conformance.config.file import from_command
from conformance.implementations.builtin import BUILT_IN, prepare
from conformance.implementations.cache import require_tool, run_tool
from conformance.model.errors import NoVerdictError
from conformance.model.measurement import Measurement
from conformance.reports import timings
from conformance.tools.bench import Contender, Sample, joined, measure

HERE = Path(__file__).parent
TIMEOUT = 120
SPIN = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10**5))"
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# Without these flags, Open MPI would use shared memory, and refuse more ranks than cores.
MPI_OVER_TCP = [
    *("--oversubscribe", "--bind-to", "none", "--mca", "pml", "ob1", "--mca", "btl", "tcp,self"),
    *("--mca", "btl_tcp_if_include", LOOPBACK, "--mca", "oob_tcp_if_include", LOOPBACK),
]


class ExternalLibrary:
    """A library with no adapter. Only the checksum of its results is checked."""

    def wrong_elements(self, count: int) -> None:
        return None


class Gloo(ExternalLibrary):
    name = "gloo"

    def __init__(self, ranks: list[subprocess.Popen[str]]) -> None:
        self._ranks = ranks

    def bench(self, count: int, rounds: int) -> list[Sample]:
        for rank in self._ranks:
            print(count, rounds, file=rank.stdin, flush=True)
        lines = [rank.stdout.readline() for rank in self._ranks if rank.stdout]
        if not all(lines):
            raise NoVerdictError("a gloo rank ended", "does --gloo name a Python that has torch?")
        return [Sample(*map(int, line.split())) for line in lines]


class Mpi(ExternalLibrary):
    """Runs mpirun anew for each turn, since idle MPI ranks spin and would slow other contenders."""

    name = "mpi"

    def __init__(self, program: Path, ranks: int) -> None:
        as_root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
        self._command = ["mpirun", *as_root, *MPI_OVER_TCP, "-n", str(ranks), str(program)]

    def bench(self, count: int, rounds: int) -> list[Sample]:
        output = run_tool([*self._command, str(count), str(rounds)], None)
        lines = [line.split()[1:] for line in output.splitlines() if line.startswith("sample ")]
        return [Sample(*map(int, words)) for words in lines]


@contextmanager
def gloo_world(python: str, size: int) -> Iterator[Gloo]:
    with ExitStack() as stack:
        store = Path(stack.enter_context(tempfile.TemporaryDirectory()), "store")
        ranks = []
        for number in range(size):
            rank = subprocess.Popen(
                [python, HERE / "gloo_rank.py", store, str(number), str(size)],
                env={**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            ranks.append(stack.enter_context(rank))
            stack.callback(rank.kill)
        yield Gloo(ranks)


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            # Linux may divide CPU time by session, so each spinner gets its own, as each rank does.
            process = subprocess.Popen([sys.executable, "-c", SPIN], start_new_session=True)
            stack.enter_context(process)
            stack.callback(process.kill)
        yield


def compare(options: argparse.Namespace, workplace: Path) -> Iterator[Measurement]:
    with_out = from_command([sys.executable, str(HERE / "reference_out.py")], "reference-out")
    adapters = [BUILT_IN["reference"], with_out, prepare(BUILT_IN["rust"], None, print)]
    adapters += [from_command(shlex.split(command), name) for name, command in options.adapter]
    program = workplace / "mpi_rank"
    if options.mpi:
        compiler = require_tool("mpicc", "--mpi", "install Open MPI with its headers")
        run_tool([compiler, "-O2", "-o", str(program), str(HERE / "mpi_rank.c")], None)
    print(timings.HEADER)
    for ranks in options.ranks:
        with ExitStack() as worlds:
            contenders: list[Contender]
            contenders = [worlds.enter_context(joined(port, ranks, TIMEOUT)) for port in adapters]
            if options.gloo:
                contenders.append(worlds.enter_context(gloo_world(options.gloo, ranks)))
            if options.mpi:
                contenders.append(Mpi(program, ranks))
            for count in options.sizes:
                yield from measure(contenders, ranks, count, options.turns, options.turn_seconds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gloo", metavar="PYTHON", help="a Python that has torch")
    parser.add_argument("--mpi", action="store_true", help="needs Open MPI's mpicc and mpirun")
    parser.add_argument(
        "--adapter",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "COMMAND"),
        help="time this adapter too, such as another release's",
    )
    parser.add_argument("--busy", type=int, default=0, metavar="N", help="spin N other processes")
    add_measuring_options(parser)
    options = parser.parse_args()
    if options.json:
        check_timings_file(options.json)
    measurements = []
    with tempfile.TemporaryDirectory() as workplace, busy_processes(options.busy):
        for measurement in compare(options, Path(workplace)):
            measurements.append(measurement)
            print(timings.row(measurement), flush=True)
    if options.json:
        write_timings(options.json, measurements)
    return 0 if all(measurement.is_right for measurement in measurements) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except NoVerdictError as error:
        sys.exit(f"error: {error}")
