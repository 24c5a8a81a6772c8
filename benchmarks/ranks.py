"""Time a four-rank test beside mpi-pytest and a cold import. See docs/performance.md."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

COLD_IMPORT = 'python -c "import numpy, pytest"'
FOUR_IMPORTS = "python with those imports, 4 times"
EXTRA_TESTS = 50

OUR_TESTS = """
import numpy as np
import pytest

@pytest.mark.ranks(4)
@pytest.mark.parametrize("number", range({count}))
def test_sum(transport, number):
    data = np.ones(1000, np.float32)
    transport.allreduce_sum(data)
    assert (data == 4).all()
"""

MPI_TESTS = """
import numpy as np
import pytest

@pytest.mark.parallel(4)
@pytest.mark.parametrize("number", range({count}))
def test_sum(number):
    from mpi4py import MPI

    data = np.ones(1000, np.float32)
    MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, data)
    assert (data == 4).all()
"""

ENVIRONMENT = {
    **{name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"},
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    # The host may have fewer than four cores.
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def seconds_for(command: Sequence[str], folder: Path) -> float:
    started = time.perf_counter()
    finished = subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(f"error: {' '.join(command)} failed:\n{finished.stdout}{finished.stderr}")
    return time.perf_counter() - started


def session(folder: Path, pytest: Sequence[str], source: str, count: int) -> Callable[[], float]:
    project = Path(tempfile.mkdtemp(dir=folder))
    (project / "test_sum.py").write_text(source.format(count=count))
    return partial(seconds_for, [*pytest, "-q", "test_sum.py"], project)


def medians(timers: dict[str, Callable[[], float]], turns: int) -> dict[str, float]:
    """Return each timer's median, leaving out a first turn that warms the caches.

    The timers run in rotation, so that a change in the machine's load affects them all alike.
    """
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(turns + 1)]
    return {name: statistics.median(times[name] for times in rounds[1:]) for name in timers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mpi-pytest", metavar="PYTHON", help="a Python with mpi-pytest and numpy")
    parser.add_argument(
        "--other-release",
        metavar="PYTHON",
        help="the full path of a Python that has another release",
    )
    parser.add_argument("--turns", type=int, default=5, metavar="N")
    options = parser.parse_args()
    if options.turns < 1:
        parser.error("--turns must be at least 1")
    tools = {"ranks": ([sys.executable, "-m", "pytest"], OUR_TESTS)}
    if options.other_release:
        command = [options.other_release, "-m", "pytest", "-p", "conformance.plugin"]
        tools["other release"] = command, OUR_TESTS
    if options.mpi_pytest:
        python = shutil.which(options.mpi_pytest)
        if not (python and shutil.which("mpiexec")):
            parser.error(f"--mpi-pytest needs mpiexec, and a Python at {options.mpi_pytest}")
        command = ["mpiexec", "-n", "4", str(Path(python).absolute()), "-m", "pytest"]
        tools["mpi-pytest"] = command, MPI_TESTS
    with tempfile.TemporaryDirectory() as name:
        folder, cold = Path(name), [sys.executable, "-c", "import numpy, pytest"]
        timers: dict[str, Callable[[], float]] = {COLD_IMPORT: partial(seconds_for, cold, folder)}
        for tool, (pytest, source) in tools.items():
            timers[f"{tool}, a session of one test"] = session(folder, pytest, source, 1)
            timers[tool] = session(folder, pytest, source, 1 + EXTRA_TESTS)
        times = medians(timers, options.turns)
    for tool in tools:
        longer, shorter = times.pop(tool), times[f"{tool}, a session of one test"]
        times[f"{tool}, each further test"] = (longer - shorter) / EXTRA_TESTS
    times[FOUR_IMPORTS] = 4 * times[COLD_IMPORT]
    for name, seconds in sorted(times.items()):
        print(f"{name:36} {seconds * 1000:7.1f} ms")
    # mpi-pytest reuses its processes between tests, so fresh processes cost it a whole session.
    for other in (FOUR_IMPORTS, "mpi-pytest, a session of one test"):
        if other in times:
            ratio = times["ranks, each further test"] / times[other]
            print(f"a further ranks test takes {ratio:.3f} of {other}")


if __name__ == "__main__":
    main()
