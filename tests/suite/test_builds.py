"""Building ports: the cache, the original's source, and a build's processes."""

import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from conformance.implementations import rust_source
from conformance.implementations.builtin import BUILT_IN, prepare
from conformance.implementations.cache import CACHE_VARIABLE, cached, run_tool
from conformance.model.errors import NoVerdictError
from conformance.model.implementation import Implementation
from tests.command import run_command, script
from tests.support import require_program


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))


def test_a_build_is_made_once_for_its_content():
    builds, together = [], threading.Barrier(4)

    def build(content):
        together.wait()
        return cached("x", [content], builds.append)

    with ThreadPoolExecutor(4) as pool:
        folders = list(pool.map(build, [b"a", b"a", b"a", b"b"]))
    assert (len(builds), len(set(folders))) == (2, 2)


def test_a_failed_build_is_not_kept():
    def fail(folder):
        (folder / "half").touch()
        raise NoVerdictError("no")

    with pytest.raises(NoVerdictError):
        cached("x", [], fail)
    assert list(cached("x", [], lambda folder: None).iterdir()) == []


def test_a_built_in_port_is_built_again_under_other_settings(tmp_path, monkeypatch):
    script(tmp_path, 'case $1 in env) echo "GOARCH=$GOARCH"; echo "GOGCCFLAGS=$$" ;; esac', "go")
    monkeypatch.setenv("PATH", str(tmp_path))
    commands = []
    for architecture in ("amd64", "386", "amd64"):
        monkeypatch.setenv("GOARCH", architecture)
        commands.append(prepare(BUILT_IN["go"], None, print).command)
    assert commands[0] == commands[2] != commands[1]


def test_the_program_that_cargo_has_just_built_is_started(tmp_path):
    require_program("cargo")
    crate = tmp_path / "my port"
    (crate / "src").mkdir(parents=True)
    (crate / "Cargo.toml").write_text('[package]\nname = "adapter"\nversion = "0.1.0"\n')
    (crate / "src/main.rs").write_text('fn main() { print!("new") }')
    (crate / "target/release").mkdir(parents=True)
    script(crate / "target/release", "echo old", "adapter")
    host = re.search(r"host: (.*)", run_tool(["cargo", "-vV"], crate))[1]
    words = ["target/release/adapter"], ["cargo", "build", "--release", "--target-dir", "target"]
    lines = [["/bin/sh", "-c", f"true && {' '.join(command)}"] for command in words]
    for command, build in (words, lines):
        settings = {"CARGO_BUILD_TARGET": host}
        port = Implementation("mine", command, None, str(crate), settings, build)
        assert run_tool(prepare(port, None, print).command, crate) == "new"


def test_without_rust_the_command_says_what_to_install(tmp_path):
    finished = run_command(tmp_path, "run", "rust", environment={"PATH": str(tmp_path)})
    assert finished.status == 2
    assert "rustup" in finished.output


def test_a_source_with_another_checksum_is_refused(tmp_path, monkeypatch):
    unpacked = tmp_path / f"registry/src/any/yscv-model-{rust_source.VERSION}/src"
    unpacked.mkdir(parents=True)
    (unpacked / "tcp_transport.rs").write_text("// not it")
    script(tmp_path, "exit 0", "cargo")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CARGO_HOME", str(tmp_path))
    with pytest.raises(NoVerdictError, match="SHA-256"):
        rust_source.published_source(print)


@pytest.mark.parametrize("place", ["crates/yscv-model/src", "src", "."])
def test_a_source_is_found_in_a_checkout_or_given_itself(tmp_path, place):
    with pytest.raises(NoVerdictError, match=r"there is no tcp_transport\.rs"):
        rust_source.find_source(tmp_path)
    (tmp_path / place).mkdir(parents=True, exist_ok=True)
    file = tmp_path / place / "tcp_transport.rs"
    file.write_text("// ours")
    assert rust_source.find_source(tmp_path) == rust_source.find_source(file) == file
    assert rust_source.read_file(file) == b"// ours"


@pytest.fixture
def pipe(tmp_path):
    """A named pipe. Its reader meets the end only when every writer has gone."""
    os.mkfifo(tmp_path / "pipe")
    return tmp_path / "pipe"


def test_a_daemon_neither_blocks_a_build_nor_dies_with_it(tmp_path, pipe):
    daemon = "(read -r word < pipe; echo still here; echo $word > pipe) &"
    assert run_tool(["sh", "-c", f"{daemon} echo built"], tmp_path) == "built\n"
    pipe.write_text("alive\n")
    assert pipe.read_text() == "alive\n"


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_build_that_is_cut_short_leaves_no_children(tmp_path, pipe, stop):
    # One child has no mark in its environment and ignores SIGTERM, and one leaves the group.
    build = f"""
        exec > pipe
        env -i /bin/sh -c 'trap "" TERM; echo; exec sleep 600' &
        '{sys.executable}' -uc 'import os, time; os.setsid(); print(); time.sleep(600)' &
        wait
    """
    program = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from conformance.implementations.cache import run_tool; run_tool(sys.argv[1:], None)"
    )
    command = [sys.executable, "-c", program, "sh", "-c", build]
    with subprocess.Popen(command, cwd=tmp_path) as suite, pipe.open() as children:
        assert [children.readline(), children.readline()] == ["\n", "\n"]
        suite.send_signal(stop)
        assert children.read() == ""
    assert suite.returncode == -stop


def test_a_failed_build_shows_both_of_its_streams(tmp_path):
    with pytest.raises(NoVerdictError, match="failed with status 3") as caught:
        run_tool(["sh", "-c", "echo $WORD; echo two >&2; exit 3"], tmp_path, "", {"WORD": "one"})
    assert caught.value.output == "one\ntwo"
