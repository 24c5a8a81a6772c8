"""What a four-rank test costs, beside mpi-pytest and a cold import. See docs/testing.md."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

COLD_IMPORT = 'python -c "import numpy, pytest"'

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
    # Four ranks, on a host that may have fewer cores.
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
    """In rotation, so that a busy spell slows all alike. A first turn warms the caches."""
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(turns + 1)]
    return {name: statistics.median(times[name] for times in rounds[1:]) for name in timers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mpi-pytest", metavar="PYTHON", help="a Python with mpi-pytest and numpy")
    parser.add_argument("--turns", type=int, default=5, metavar="N")
    options = parser.parse_args()
    if options.turns < 1:
        parser.error("--turns must be at least 1")
    # Each with the number of extra tests in its longer session.
    tools = {"ranks": ([sys.executable, "-m", "pytest", "-p", "conformance.plugin"], OUR_TESTS, 50)}
    if options.mpi_pytest:
        python = str(Path(options.mpi_pytest).absolute())
        if not Path(python).is_file():
            parser.error(f"--mpi-pytest: there is no file {python}")
        tools["mpi-pytest"] = [python, "-m", "pytest"], MPI_TESTS, 4
    with tempfile.TemporaryDirectory() as name:
        folder, cold = Path(name), [sys.executable, "-c", "import numpy, pytest"]
        timers: dict[str, Callable[[], float]] = {COLD_IMPORT: partial(seconds_for, cold, folder)}
        for tool, (pytest, source, extra) in tools.items():
            timers[tool] = session(folder, pytest, source, 1)
            timers[f"{tool}, more"] = session(folder, pytest, source, 1 + extra)
        times = medians(timers, options.turns)
    costs = {it: (times[f"{it}, more"] - times[it]) / extra for it, (*_, extra) in tools.items()}
    for tool, cost in costs.items():
        print(f"{tool}: {cost * 1000:.0f} ms a test; a session of one test, {times[tool]:.2f} s")
    costs[COLD_IMPORT] = times[COLD_IMPORT]
    print(f"{COLD_IMPORT}: {costs[COLD_IMPORT] * 1000:.0f} ms")
    for other in list(costs)[1:]:
        print(f"ranks / {other}: {costs['ranks'] / costs[other]:.3f}")


if __name__ == "__main__":
    main()
