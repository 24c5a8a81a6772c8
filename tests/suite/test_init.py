"""The `init` command: each starter works as it is written, and nothing is ever overwritten."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from array import array
from contextlib import chdir, redirect_stderr, redirect_stdout
from io import StringIO
from unittest import mock

import numpy as np
import pytest

from conformance.cli import main
from conformance.config.file import load_config
from conformance.implementations.builtin import SOURCES, prepare
from conformance.implementations.cache import run_tool
from conformance.implementations.starters.python.adapter import spell
from tests.command import A_MUST, run_command
from tests.support import require_program

TOOLS = {"python": "python3", "rust": "rustc", "go": "go", "c": "cc", "node": "node"}
# A few rules are enough here, because tests/gates runs the whole suite against the starters.
RULES = ["frame.values-little-endian", "allreduce.world-of-one", "join.world-size-positive"]
# As in the real crate, the error has more than one variant.
STAND_IN_CRATE = """
mod tcp_transport;
pub use tcp_transport::*;

#[derive(Debug)]
pub enum ModelError {
    Other,
    TransportError(String),
}

impl std::fmt::Display for ModelError {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{self:?}")
    }
}
"""


def init(language, target, folder):
    """Run `init` in this process, which is quicker than starting Python for each test."""
    out, errors = StringIO(), StringIO()
    with chdir(folder), redirect_stdout(out), redirect_stderr(errors), mock.patch("signal.signal"):
        try:
            status = main(["init", "--language", language, target])
        except SystemExit as refusal:
            status = refusal.code
    return subprocess.CompletedProcess([], status, out.getvalue(), errors.getvalue())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("language", TOOLS)
def test_a_starter_passes_by_the_commands_that_init_prints(language, tmp_path):
    require_program(TOOLS[language])
    started = init(language, "new/café port", tmp_path)
    assert started.returncode == 0, started.stderr
    cd, run, _ = [shlex.split(line) for line in started.stdout.splitlines() if line[0] == " "]
    assert cd == ["cd", "new/café port"]

    judged = run_command(tmp_path / cd[1], *run[1:], *(f"--case={rule}" for rule in RULES))

    assert judged.status == 0, judged.output
    outcomes = {(case["rule"], case["outcome"]) for case in judged.report["cases"]}
    assert outcomes == {(rule, "pass") for rule in RULES}


@pytest.mark.parametrize("language", ["go", "c", "node", "java"])
def test_the_starter_of_a_built_in_port_is_that_port(language, tmp_path):
    init(language, ".", tmp_path)
    written = contents(tmp_path)
    del written["tcpreduce.toml"]
    assert written == contents(SOURCES / language)


def test_the_python_starter_needs_only_the_standard_library(tmp_path):
    init("python", ".", tmp_path)
    without_packages = [sys.executable, "-S", "-E", "adapter.py"]
    requests = "hello 1\ncoordinator 127.0.0.1:0 1\nallreduce 3f800000\n"
    served = subprocess.run(
        without_packages, cwd=tmp_path, input=requests, capture_output=True, text=True
    )
    assert served.stdout.splitlines()[1:] == ["@ok", "@ok 3f800000"], served.stderr


def test_the_python_starter_runs_an_edit_that_keeps_the_size_and_the_time(tmp_path):
    init("python", ".", tmp_path)
    port = load_config(tmp_path / "tcpreduce.toml").find("my-port")
    source = tmp_path / "transport.py"
    for word in ("old", "new"):
        source.write_text(f"print('{word}'); raise SystemExit")
        os.utime(source, (1e9, 1e9))
        command = prepare(port, None, print).command
        assert run_tool(command, tmp_path, "", {"PYTHONDONTWRITEBYTECODE": ""}) == f"{word}\n"


def test_a_bug_that_the_node_starter_wraps_is_no_error_reply(tmp_path):
    require_program("node")
    init("node", ".", tmp_path)
    source = tmp_path / "join.mjs"
    source.write_text(source.read_text().replace("throw new Error(", "throw new Eror("))
    requests = "coordinator 127.0.0.1:0 0\nworker nowhere 1 2\n"
    served = subprocess.run(
        ["node", "adapter.mjs"], cwd=tmp_path, input=requests, capture_output=True, text=True
    )
    assert (served.returncode, served.stdout) == (1, "@error world_size must be > 0\n")
    assert "ReferenceError: Eror" in served.stderr


def test_the_cargo_starter_links_the_checkout_that_its_manifest_suggests(tmp_path):
    require_program("cargo")
    crate = tmp_path / "yscv/crates/yscv-model"
    (crate / "src").mkdir(parents=True)
    package = '[package]\nname = "yscv-model"\nversion = "9.0.0"\nedition = "2021"\n'
    (crate / "Cargo.toml").write_text(package)
    (crate / "src/lib.rs").write_text(STAND_IN_CRATE)
    shutil.copy(SOURCES / "starters/rust/tcp_transport.rs", crate / "src")
    init("cargo", "port", tmp_path)
    manifest = tmp_path / "port/Cargo.toml"
    unpinned = re.sub(r"(?m)^yscv-model = .*$", "", manifest.read_text())
    manifest.write_text(unpinned.replace("# yscv-model = ", "yscv-model = "))

    settings = {"CARGO_PROFILE_RELEASE_OPT_LEVEL": "0", "CARGO_TARGET_DIR": "elsewhere"}
    cases = ["--case", A_MUST, "--case=join.world-size-positive"]
    finished = run_command(manifest.parent, "run", "my-port", *cases, environment=settings)

    assert finished.status == 0, finished.output
    assert set(finished.outcomes.values()) == {"pass"}


@pytest.mark.parametrize(
    "convert",
    [
        lambda bits: array("f", bits.tobytes()),
        lambda bits: bits.view(np.float32),
        lambda bits: np.frombuffer(bits.tobytes(), np.float32),
        lambda bits: np.frombuffer(b"x" + bits.tobytes(), np.float32, offset=1),
        lambda bits: bits.astype(">u4").view(">f4"),
        lambda bits: bits.repeat(2).view(np.float32)[::2],
    ],
    ids=["array", "numpy", "read-only", "unaligned", "big-endian", "strided"],
)
def test_the_python_starter_keeps_the_bits_of_any_float32_array(convert):
    values = convert(np.array([0x3F800000, 0x80000000, 0x00000001, 0x7FA00001], np.uint32))
    # The second call shows that the first did not swap the bytes of the caller's array.
    assert spell(values) == spell(values) == "3f80000080000000000000017fa00001"
    assert spell(values[:0]) == "-"


@pytest.mark.parametrize("convert", [list, np.array, lambda values: array("d", values)])
def test_the_python_starter_takes_doubles_too(convert):
    assert spell(convert([1.0, -0.0, 2.0**-149])) == "3f8000008000000000000001"
    assert spell(convert([])) == "-"


def test_every_commented_setting_works_once_it_is_turned_on(tmp_path):
    init("node", ".", tmp_path)
    path = tmp_path / "tcpreduce.toml"
    path.write_text(re.sub(r"^# (?=[\w-]+ = )", "", path.read_text(), flags=re.MULTILINE))
    port = load_config(path).find("my-port")
    assert port.known_failures == str(tmp_path / "known-failures.txt")
    assert port.build
    assert port.timeout
    assert port.environment


def test_other_files_are_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    started = init("node", ".", tmp_path)
    assert started.returncode == 0
    assert "  cd " not in started.stdout
    assert contents(tmp_path)["notes.txt"] == b"mine"


@pytest.mark.parametrize(
    ("language", "name"),
    [
        ("go", "transport.go"),
        ("go", "tcpreduce.toml"),
        ("go", "adapter"),
        ("java", "adapter-classes"),
        ("cargo", "Cargo.lock"),
    ],
)
def test_a_file_in_the_way_is_refused_before_anything_is_written(language, name, tmp_path):
    (tmp_path / name).write_text("mine")
    refused = init(language, ".", tmp_path)
    assert refused.returncode == 2
    assert f"already has {name}\n" in refused.stderr
    assert contents(tmp_path) == {name: b"mine"}


def test_a_dangling_symlink_is_not_overwritten(tmp_path):
    (tmp_path / "transport.py").symlink_to("elsewhere.py")
    refused = init("python", ".", tmp_path)
    assert refused.returncode == 2
    assert "already has transport.py" in refused.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["transport.py"]


@pytest.mark.parametrize("target", ["src", "src/below", "."])
def test_a_file_where_a_folder_is_needed_is_refused(target, tmp_path):
    (tmp_path / "src").write_text("mine")
    refused = init("cargo", target, tmp_path)
    assert refused.returncode == 2
    assert "src is not a folder" in refused.stderr
    assert contents(tmp_path) == {"src": b"mine"}


def test_a_folder_that_cannot_be_made_is_refused_with_the_cause(tmp_path):
    refused = init("c", "x" * (os.pathconf(tmp_path, "PC_NAME_MAX") + 1), tmp_path)
    assert refused.returncode == 2
    assert refused.stderr.endswith(": File name too long\n")


def test_an_unknown_language_is_refused_with_the_known_ones(tmp_path):
    refused = init("cobol", "port", tmp_path)
    assert refused.returncode == 2
    assert all(language in refused.stderr for language in TOOLS)
    assert not contents(tmp_path)
