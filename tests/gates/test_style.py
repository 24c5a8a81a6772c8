"""Code in other languages, held to each language's usual tools."""

import subprocess

import pytest

from tests.command import ROOT
from tests.support import require_program

ADAPTERS = ROOT / "conformance/implementations"
C_PORT = sorted((ADAPTERS / "c").glob("*.c"))
RUST_FILES = [
    ADAPTERS / "rust/main.rs",
    ROOT / "conformance/implementations/starters/rust/tcp_transport.rs",
]
WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
CHECKS = {
    "gofmt": ["gofmt", "-l", ADAPTERS / "go"],
    "go vet": ["go", "-C", ADAPTERS / "go", "vet", "."],
    "cc": ["cc", "-std=c11", "-fsyntax-only", *WARNINGS, *C_PORT],
    "clang-format": [
        *("clang-format", "--dry-run", "-Werror"),
        *(*C_PORT, *ADAPTERS.glob("c/*.h"), *ROOT.glob("benchmarks/*.c")),
    ],
    "prettier": ["npx", "--yes", "prettier@3", "--list-different", ADAPTERS / "node"],
    "actionlint": ["actionlint"],
}


@pytest.mark.parametrize("command", CHECKS.values(), ids=CHECKS)
def test_the_checker_finds_nothing(command):
    require_program(command[0])
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert (finished.returncode, finished.stdout) == (0, ""), finished.stderr


@pytest.mark.parametrize("path", RUST_FILES, ids=lambda path: path.name)
def test_rustfmt_changes_nothing(path):
    # Through standard input, since rustfmt would look for the module that main.rs declares.
    command, source = [require_program("rustfmt"), "--edition=2021"], path.read_text()
    assert subprocess.check_output(command, input=source, text=True) == source
