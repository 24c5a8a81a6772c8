"""A run depends on nothing around it: the user's folder, other runs, other programs."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.implementations.builtin import REFERENCE
from conformance.model.implementation import Implementation
from conformance.system import leases
from conformance.system.processes import AdapterProcess
from tests.command import A_MUST, COMMAND, ROOT, mutant_command, pytest_session, run_command, script

GENERATED = "frame.bits-preserved/worker/generated"
TRAP = "raise SystemExit('a file of the user was loaded')\n"


@pytest.mark.parametrize("workers", ["0", "1"])
def test_the_users_pytest_set_up_is_ignored_and_no_file_is_left(tmp_path, workers):
    folder, temporary = tmp_path / "project", tmp_path / ("long" * 30)
    (folder / "conformance").mkdir(parents=True)
    temporary.mkdir()
    for name in ("conftest.py", "numpy.py", "random.py", "select.py", "conformance/__init__.py"):
        (folder / name).write_text(TRAP)
    (folder / "pytest.ini").write_text("[pytest]\naddopts = --no-such-flag\n")
    (folder / "pyproject.toml").write_text("[broken")
    before = sorted(tmp_path.rglob("*"))
    environment = {"PYTEST_ADDOPTS": "-k nothing", "PYTEST_PLUGINS": "no", "TMPDIR": str(temporary)}
    arguments = ["run", "-n", workers, "--case", A_MUST, "--case", GENERATED]
    finished = run_command(folder, *arguments, environment=environment)
    assert finished.outcomes == {A_MUST: "pass", GENERATED: "pass"}
    assert "was loaded" not in finished.output
    assert sorted(tmp_path.rglob("*")) == before


def test_an_adapter_starts_in_the_users_folder(tmp_path):
    (tmp_path / "beside.py").write_text(
        "from conformance.implementations.mutants.adapter import main\n"
    )
    script(tmp_path, f"exec '{sys.executable}' -c 'import beside; beside.main([\"plain\"])'")
    assert run_command(tmp_path, "run", "--case", A_MUST, "--", "./adapter.sh").status == 0


def test_two_runs_at_once_do_not_collide(tmp_path):
    def run(name):
        (tmp_path / name).mkdir()
        return run_command(tmp_path / name, "run", "--case=join.rank*", command=COMMAND).status

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(run, "ab")) == [0, 0]


def test_a_leased_or_listening_port_is_not_leased_again(monkeypatch):
    leased, listening = leases.Lease(), leases.Lease()
    with socket.create_server(("127.0.0.1", listening.port)):
        listening.release()
        for port in (leased.port, listening.port):
            monkeypatch.setattr(leases, "_candidates", lambda port=port: [port])
            with pytest.raises(OSError, match="no free port"):
                leases.Lease()
    leased.release()


def test_a_new_lease_is_free_while_another_thread_starts_adapters():
    """Until its exec, a child has a copy of every open socket, including a lease's trial bind."""

    def start_adapters():
        for _ in range(100):
            AdapterProcess(Implementation("brief", ["true"])).dispose()

    with ThreadPoolExecutor() as pool:
        starting = pool.submit(start_adapters)
        while not starting.done():
            lease = leases.Lease()
            is_taken = leases.is_listened_on("127.0.0.1", lease.port)
            lease.release()
            assert not is_taken
        starting.result()


@pytest.mark.parametrize("role", ["coordinator", "worker"])
def test_a_port_that_a_stranger_takes_is_not_the_implementations_failure(role):
    strangers = []

    def body():
        if not strangers:
            strangers.append(socket.create_server(("127.0.0.1", world.port)))
        ScriptedWorld.join(world).check_usable()

    with World(REFERENCE, role, timeout=5) as world:
        assert world.attempt(body) is None
    strangers[0].close()


def test_plain_pytest_runs_the_cases_in_the_checkout():
    finished = pytest_session(ROOT, "conformance", "-n2", "--tcpreduce-case=frame.empty")
    assert finished.returncode == 0
    assert "6 passed" in finished.stdout


DESELECTS_LAST = """
import pytest

@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    yield
    del items[1:]
"""
LAZY_NAME = """
class Lazy:
    @property
    def __class__(self):
        raise RuntimeError("not configured")

settings = Lazy()
"""


def test_the_plugin_bears_late_deselection_and_lazy_names(tmp_path):
    (tmp_path / "conftest.py").write_text(DESELECTS_LAST)
    (tmp_path / "test_own.py").write_text(LAZY_NAME)
    session = ["-p", "conformance.plugin", "test_own.py", "--pyargs", "conformance.cases", "-n1"]
    finished = pytest_session(tmp_path, *session, "--tcpreduce-case=join.duplicate-rank/*/?")
    assert finished.returncode == 0, finished.stdout
    assert "1 passed" in finished.stdout


def test_the_plugin_joins_a_users_own_session(tmp_path):
    (tmp_path / "test_own.py").write_text("def test_own():\n    assert 1 + 1 == 2\n")
    session = ["-p", "conformance.plugin", "test_own.py", "--pyargs", "conformance.cases"]
    session += ["--tcpreduce-case=info.*", "--tcpreduce-command"]
    session.append(subprocess.list2cmdline(mutant_command("worker-says-two")))
    lenient = pytest_session(tmp_path, *session, "-k", "own or (worker-world-size and 5)")
    assert lenient.returncode == 0
    assert "1 passed" in lenient.stdout
    assert "1 xfailed" in lenient.stdout
    strict = pytest_session(tmp_path, *session, "-k", "worker-world-size", "--tcpreduce-strict")
    assert strict.returncode == 1
    assert "diagnosis  the transport reports a wrong world size" in strict.stdout
    assert pytest_session(tmp_path, *session[:-1], "").returncode == 2
