"""Runs that span every language, or several hosts."""

import os
import subprocess
import sys
from contextlib import ExitStack

from conformance.implementations.builtin import BUILT_IN, RECIPES
from conformance.implementations.cache import CACHE_VARIABLE
from conformance.system.leases import Lease
from tests.command import run_command
from tests.support import require_program

SOCKET_WORKER = [sys.executable, "-u", "-m", "execnet.script.socketserver"]


def test_every_language_works_with_every_other(tmp_path):
    for recipe in RECIPES.values():
        require_program(recipe.tool)
    finished = run_command(tmp_path, "interop", *BUILT_IN)
    assert (finished.status, finished.report["complete"]) == (0, True), finished.output
    pairings = {case_id.split("/", 1)[1] for case_id in finished.outcomes}
    assert sum(pairing.startswith("pair/") for pairing in pairings) == 36
    assert sum(pairing.startswith("mixed/") for pairing in pairings) == 6


def test_socket_workers_share_a_run_and_build_their_own_adapters(tmp_path):
    require_program("cc")
    hosts, flags = [tmp_path / "host-1", tmp_path / "host-2"], []
    with ExitStack() as workers:
        for host in hosts:
            host.mkdir()
            lease = Lease()
            workers.callback(lease.release)
            address = f"127.0.0.1:{lease.port}"
            worker = subprocess.Popen(
                [*SOCKET_WORKER, address],
                cwd=host,
                env={**os.environ, CACHE_VARIABLE: str(host / "cache")},
                stdout=subprocess.PIPE,
            )
            workers.enter_context(worker)
            workers.callback(worker.kill)
            assert any(b"Accept loop" in line for line in worker.stdout)
            flags.append(f"--tx=socket={address}")
        # execnet never closes its gateways' sockets, and leaves them to the garbage collector.
        warnings = {"PYTHONWARNINGS": "error,ignore::ResourceWarning"}
        finished = run_command(
            tmp_path, "run", "c", "--case=join.rank*", *flags, environment=warnings
        )
    assert finished.status == 0, finished.output
    assert [len(list(host.glob("cache/c-*/adapter"))) for host in hosts] == [1, 1]
