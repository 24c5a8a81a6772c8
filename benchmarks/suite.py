"""Time the suite and its tests beside an earlier release. See docs/suite.md."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from decode import make_capture

ROOT = Path(__file__).resolve().parent.parent
RELEASE = "f0e993a"
RUN = "tcpreduce-conformance run --seed=1 --json=report.json"
# A command that takes under a second gets this many times as many turns.
QUICK_TURNS_FACTOR = 10
SAMPLE_SECONDS = 0.1


@dataclass(frozen=True)
class Job:
    command: str
    turns: int
    measures_memory: bool = False


def jobs(folder: Path, turns: int) -> dict[str, Job]:
    subprocess.run(["javac", "-d", folder, ROOT / "benchmarks/plain_port/Adapter.java"], check=True)
    make_capture(folder / "small.pcap", size=1000, length=4, segment=1448)
    quick = ["--version", "--help", "rules", f"decode {folder}/small.pcap"]
    return {
        **{
            words.split()[0]: Job(f"tcpreduce-conformance {words}", QUICK_TURNS_FACTOR * turns)
            for words in quick
        },
        "reference": Job(f"{RUN} reference", turns, measures_memory=True),
        "rust": Job(f"{RUN} rust", turns, measures_memory=True),
        "rust-strict": Job(f"{RUN} rust --strict --known-failures=builtin:rust", turns),
        "jvm": Job(
            f"{RUN} --reuse -- java -Xmx1g -cp {folder} Adapter", turns, measures_memory=True
        ),
        "tests": Job("pytest -n auto", 1),
    }


class Installation:
    """A clone of one commit, installed as the README says."""

    def __init__(self, folder: Path, commit: str) -> None:
        self._folder = folder
        subprocess.run(["git", "clone", "-qn", ROOT, folder], check=True)
        subprocess.run(["git", "checkout", "-q", commit], cwd=folder, check=True)
        subprocess.run([sys.executable, "-m", "venv", folder / ".venv"], check=True)
        self.seconds("pip install -q .[test]")
        # Build the original here, so that no timed run includes its build.
        self.seconds(f"{RUN} rust --case=frame.empty")

    def seconds(self, command: str) -> float:
        (self._folder / "report.json").unlink(missing_ok=True)
        start = time.monotonic()
        if status := self._start(command).wait():
            print((self._folder / "output.txt").read_text(), file=sys.stderr)
            sys.exit(f"{command}: status {status} in {self._folder.name}")
        return time.monotonic() - start

    def outcomes(self) -> dict[str, str]:
        """Return the outcome of each case of the last command, or {} if it wrote no report."""
        report = self._folder / "report.json"
        cases = json.loads(report.read_text())["cases"] if report.exists() else []
        return {case["id"]: case["outcome"] for case in cases}

    def peak_mebibytes(self, command: str) -> float:
        """Run the command, and return its processes' peak memory. A shared page counts once."""
        process, peak = self._start(command), 0
        while process.poll() is None:
            peak = max(peak, _proportional_bytes(psutil.Process(process.pid)))
            time.sleep(SAMPLE_SECONDS)
        return peak / 2**20

    def _start(self, command: str) -> subprocess.Popen[bytes]:
        program, *arguments = command.split()
        variables = {**os.environ, "TCPREDUCE_CACHE_DIR": f"{self._folder}.cache"}
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
        with (self._folder / "output.txt").open("wb") as output:
            return subprocess.Popen(
                [self._folder / ".venv/bin" / program, *arguments],
                cwd=self._folder,
                env=variables,
                stdout=output,
                stderr=output,
            )


def _proportional_bytes(leader: psutil.Process) -> int:
    total = 0
    for member in [leader, *leader.children(recursive=True)]:
        with suppress(psutil.Error):
            total += member.memory_full_info().pss
    return total


def row(name: str, old: float, new: float, unit: str) -> str:
    return f"| {name} | {old:,.2f} {unit} | {new:,.2f} {unit} | {new / old:.2f} |"


def compare(name: str, job: Job, old: Installation, new: Installation) -> None:
    times: dict[Installation, list[float]] = {old: [], new: []}
    for turn in range(job.turns):
        for installation in (new, old) if turn % 2 else (old, new):
            times[installation].append(installation.seconds(job.command))
        now = new.outcomes()
        for case, before in old.outcomes().items():
            if now.get(case) != before:
                print(f"{name}: {case} was {before}, and is {now.get(case)}", file=sys.stderr)
    rounded = [[round(seconds, 2) for seconds in series] for series in times.values()]
    print(name, *rounded, file=sys.stderr)
    print(row(name, statistics.median(times[old]), statistics.median(times[new]), "s"), flush=True)
    if job.measures_memory:
        # Memory is measured in a separate run, because the sampling takes processor time.
        old_peak, new_peak = old.peak_mebibytes(job.command), new.peak_mebibytes(job.command)
        print(row(f"{name}, peak memory", old_peak, new_peak, "MiB"), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default=RELEASE, metavar="COMMIT", help="default: 0.2.0")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--only", nargs="+", metavar="ROW")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        known = jobs(folder, options.turns)
        if unknown := set(options.only or ()) - set(known):
            parser.error(f"no row is called {', '.join(unknown)}: choose from {', '.join(known)}")
        old, new = (Installation(folder / commit, commit) for commit in (options.against, "HEAD"))
        print(f"| | {options.against} | HEAD | Ratio |\n|---|--:|--:|--:|")
        for row_name in options.only or known:
            compare(row_name, known[row_name], old, new)


if __name__ == "__main__":
    main()
