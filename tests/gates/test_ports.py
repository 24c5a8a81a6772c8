"""The built-in ports and the starters, built with their real toolchains."""

import shutil
import subprocess
from contextlib import ExitStack

import pytest

from conformance.implementations.builtin import RECIPES, built_in, prepare
from conformance.model.errors import NoVerdictError
from conformance.model.implementation import Implementation
from conformance.system.leases import Lease
from tests.command import A_MUST, run_command, script
from tests.support import require_program
from tests.transport.helpers import call, word


@pytest.mark.timeout(900)
@pytest.mark.parametrize("words", ["go", "c", "node --reuse", "java --reuse"])
def test_the_port_passes_every_rule(tmp_path, words):
    name, *flags = words.split()
    require_program(RECIPES[name].tool)
    finished = run_command(tmp_path, "run", name, "--strict", *flags)
    assert (finished.status, finished.report["complete"]) == (0, True), finished.output


@pytest.mark.timeout(900)
def test_the_rust_starter_passes_every_rule(tmp_path):
    """test_tutorial.py covers the Python starter. Go, C, Node and Java's are the ports above."""
    require_program("rustc")
    assert run_command(tmp_path, "init", "--language=rust", ".").status == 0
    finished = run_command(tmp_path, "run", "my-port", "--strict")
    assert (finished.status, finished.report["complete"]) == (0, True), finished.output


def test_the_rust_starter_releases_a_blocked_writer_when_another_peer_times_out(tmp_path):
    assert run_command(tmp_path, "init", "--language=rust", ".").status == 0
    subprocess.run(
        [require_program("rustc"), "--edition=2021", "main.rs"], cwd=tmp_path, check=True
    )
    lease, requests = Lease(), tmp_path / "requests"
    requests.write_text(f"timeout 3000\ncoordinator 127.0.0.1:{lease.port} 3\nrecv 0\nclose\n")
    with ExitStack() as stack:
        stack.callback(lease.release)
        adapter = subprocess.Popen(
            [tmp_path / "main"], stdin=stack.enter_context(requests.open()), stdout=subprocess.PIPE
        )
        stack.enter_context(adapter)
        stack.callback(adapter.kill)
        address = f"127.0.0.1:{lease.port}"
        _, writer = [stack.enter_context(call(address, word(rank))) for rank in (1, 2)]
        writer.settimeout(20)
        with pytest.raises(ConnectionError):
            writer.sendall(bytes(2**27))
        assert b"@error rank 1: timed out" in adapter.stdout.read()


def test_the_java_starter_works_and_keeps_no_class_of_a_deleted_source(tmp_path):
    require_program("javac")
    folder, judging = tmp_path / "café port", ["run", "my-port", "--case", A_MUST]
    assert run_command(tmp_path, "init", "--language=java", folder).status == 0
    finished = run_command(folder, *judging)
    assert finished.status == 0, finished.output

    (folder / "Aggregator.java").unlink()
    # A manual `javac` would leave the class beside the sources.
    shutil.copy(folder / "adapter-classes/Aggregator.class", folder)
    (folder / "adapter-classes/notes.txt").write_text("mine")
    finished = run_command(folder, *judging)
    assert finished.status == 2
    assert "new Aggregator(" in finished.output
    assert (folder / "adapter-classes/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("programs", [["java"], ["java", "javac"]], ids=["jre", "stubs"])
def test_without_a_jdk_the_error_says_to_install_one(tmp_path, monkeypatch, programs):
    for program in programs:
        script(tmp_path, "echo no runtime was found; exit 1", program)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(NoVerdictError, match=r"(?s)javac.*install a JDK, version 17"):
        prepare(built_in("java"), None, print)


def test_a_configured_java_is_not_taken_for_the_built_in_one():
    theirs = Implementation("java", ["./theirs"], build=["true"])
    assert prepare(theirs, None, print) == Implementation("java", ["./theirs"])
