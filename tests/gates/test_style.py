"""Checks the code that is not Python with each language's usual formatter and linter."""

import subprocess

import pytest

from tests.command import ROOT
from tests.support import require_program

ADAPTERS = ROOT / "conformance/implementations"
C_PORT = sorted((ADAPTERS / "c").glob("*.c"))
JAVA_PORT = sorted((ADAPTERS / "java").glob("*.java"))
RUST_FILES = [
    ADAPTERS / "starters/cargo/head.rs",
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
# This is the last version that runs on Java 17.
JAVA_FORMATTER = "com.google.googlejavaformat:google-java-format:1.28.0:jar:all-deps"


def check(*command):
    require_program(command[0])
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert (finished.returncode, finished.stdout) == (0, ""), finished.stderr


@pytest.mark.parametrize("command", CHECKS.values(), ids=CHECKS)
def test_the_checker_finds_nothing(command):
    check(*command)


def test_javac_has_no_warning(tmp_path):
    check("javac", "--release=17", "-Xlint:all", "-Werror", "-d", tmp_path, *JAVA_PORT)


def test_google_java_format_changes_nothing(tmp_path):
    fetch = [
        "--batch-mode",
        "--quiet",
        "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy",
    ]
    places = [f"-Dartifact={JAVA_FORMATTER}", f"-DoutputDirectory={tmp_path}"]
    subprocess.run([require_program("mvn"), *fetch, *places], cwd=tmp_path, check=True)
    [jar] = tmp_path.glob("*.jar")
    check("java", "-jar", jar, "--dry-run", *JAVA_PORT, *ROOT.glob("benchmarks/*/*.java"))


@pytest.mark.parametrize("path", RUST_FILES, ids=lambda path: path.name)
def test_rustfmt_changes_nothing(path):
    # Use standard input. Given a path, rustfmt would look for the module that main.rs declares.
    command, source = [require_program("rustfmt"), "--edition=2021"], path.read_text()
    assert subprocess.check_output(command, input=source, text=True) == source
