"""Runs the recipes of docs/checkers.md with the real tools, on clean and on faulty ports."""

import html
import json
import os
import re
import shlex
import subprocess
import sysconfig
from pathlib import Path

import pytest

from tests.command import ROOT, run_command
from tests.support import require_program

pytestmark = pytest.mark.timeout(1200)

PAGE = (ROOT / "docs/checkers.md").read_text(encoding="utf-8")
RECIPES = dict(re.findall(r"^### (\w+: .*)\n(?:(?!#).*\n)*?```sh\n((?:.*\n)*?)```", PAGE, re.M))
ASAN, TSAN = "C: AddressSanitizer, LeakSanitizer and UBSan", "C: ThreadSanitizer"
MSAN, VALGRIND, RACE = "C: MemorySanitizer", "C: valgrind", "Go: the race detector"
# These recipes run the whole suite. The others run `SAMPLE`, which covers both roles, errors,
# threads, deadlines and an abort.
IN_FULL = (ASAN, RACE)
SAMPLE = [
    *("process.clean-exit", "frame.values-little-endian", "sum.subnormals/*/short"),
    *(
        "allreduce.loopback-pair",
        "*/coordinator/during-a-long-wait",
        "join.nobody-listening/*/refused",
    ),
    *("limit.huge-count/worker/recv-ffffffff", "frame.signalling-nan/worker/*"),
]
# A recipe's last command prints this about the transport, if the processes saved their data.
COVERED = {
    "C: gcov": r"transport\.c'\nLines executed:[5-9]\d\.",
    "Go: coverage": r"total\s+\(statements\)\s+[5-9]\d\.",
    "Rust: instrument-coverage": r"tcp_transport\.rs +\d+ +\d+ +[5-9]\d\.",
    "Python: coverage.py": r"transport\.py +\d+ +\d+ +[5-9]\d%",
    "Python: coverage.py for a class": r"transport\.py +\d+ +\d+ +[5-9]\d%",
    "Node: V8's coverage": r"transport\.mjs +\| +[5-9]\d",
    "Java: JaCoCo": r",Transport,\d+,[1-9]\d\d,",
}
PROGRAMS = r"\b(?:cc|clang|go|rustc|valgrind|node|javac|mvn|llvm-\w+|qemu-\w+|\w+-linux-gnu-gcc) "


def start(folder, title):
    for program in re.findall(PROGRAMS, RECIPES[title]):
        require_program(program.strip())
    language = title.partition(":")[0].lower()
    assert run_command(folder, "init", "--language", language, ".").status == 0


def shell(folder, commands):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    return subprocess.run(
        ["sh", "-ec", commands],
        cwd=folder,
        env={**os.environ, "PATH": path, "CC": "cc"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def follow(folder, title, flags):
    return shell(folder, RECIPES[title].replace("conformance run", f"conformance run {flags}"))


def only(globs):
    return shlex.join(f"--case={glob}" for glob in globs)


def plant(path, after, code):
    """Insert `code` on a new line after the text `after`, and return that line's number."""
    before, _, rest = Path(path).read_text().partition(after)
    assert rest
    Path(path).write_text(f"{before}{after}\n{code}{rest}")
    return (before + after).count("\n") + 2


def test_every_block_of_the_page_is_a_recipe():
    assert PAGE.count("```sh") == len(RECIPES)
    assert {*COVERED, *IN_FULL} <= set(RECIPES)


@pytest.mark.parametrize("title", sorted(RECIPES, key=lambda title: title not in IN_FULL))
def test_the_starter_is_clean_under_the_recipe(tmp_path, title):
    start(tmp_path, title)
    finished = follow(tmp_path, title, "--strict " + only([] if title in IN_FULL else SAMPLE))
    assert finished.returncode == 0, finished.stdout
    assert re.search(COVERED.get(title, "PASS"), finished.stdout), finished.stdout


C_ROUND = "size_t peer_count = transport->peer_count, size = frame_size(count);"
OVER_READ = "{ char *volatile p = calloc(1, 8); volatile char c = p[8]; free(p); }"
USE_AFTER_FREE = "{ char *volatile p = calloc(1, 8); free(p); volatile char c = *p; }"
LEAK = "{ void *volatile p = malloc(24); p = 0; }"
UNSET = "{ int *volatile p = malloc(4); if (*p == 1) getpid(); free(p); }"
C_RACE = (
    "{ int pthread_create(), pthread_join(); void *bump(void *); unsigned long thread; int *p ="
    " calloc(1, 4); pthread_create(&thread, 0, bump, p); usleep(2000); volatile int seen = *p;"
    " pthread_join(thread, 0); free(p); }"
)
GO_RACE = "n, done := 0, make(chan int); go func() { n++; done <- 1 }(); n++; <-done"
PLANTED = [
    (ASAN, OVER_READ, "heap-buffer-overflow"),
    (ASAN, USE_AFTER_FREE, "heap-use-after-free"),
    (
        ASAN,
        "{ char *p = calloc(1, 8); volatile char c = p[8 + count]; free(p); }",
        "heap-buffer-overflow",
    ),
    (ASAN, LEAK, "memory leak"),
    (ASAN, "{ volatile int bytes = 0x7fffffff; bytes += 4; }", "signed integer overflow"),
    (TSAN, C_RACE, "data race"),
    (MSAN, UNSET, "use-of-uninitialized-value"),
    (VALGRIND, OVER_READ, "invalid read"),
    (VALGRIND, LEAK, "memory leak"),
    (RACE, GO_RACE, "data race"),
]


@pytest.mark.parametrize(("title", "code", "kind"), PLANTED, ids=lambda text: text[:19])
def test_a_fault_that_changes_no_byte_is_named_in_every_report(tmp_path, title, code, kind):
    start(tmp_path, title)
    if title == RACE:
        after = "func (t *Transport) AllReduceSum(buffer []float32) error {"
        place = f"transport.go:{plant(tmp_path / 'transport.go', after, code)}"
    else:
        place = f"transport.c:{plant(tmp_path / 'transport.c', C_ROUND, code)}"
    if title == TSAN:
        (tmp_path / "bump.c").write_text("void *bump(void *p) { ++*(int *)p; return p; }\n")
        place = "bump.c:1"
    reports = {name: tmp_path / f"report.{name}" for name in ("json", "junit", "markdown", "html")}
    flags = " ".join(f"--{name}={path}" for name, path in reports.items())
    cases = only(["allreduce.empty", "allreduce.real-processes/world/size-3"])
    finished, finding = follow(tmp_path, title, f"{flags} {cases}"), f"{kind} at {place}"
    assert finished.returncode == 1, finished.stdout
    assert re.findall(r"^FAIL  (.*) \(", finished.stdout, re.M) == [finding], finished.stdout
    for path in reports.values():
        assert finding in html.unescape(path.read_text())
    again = shell(tmp_path, json.loads(reports["json"].read_text())["cases"][0]["rerun"])
    assert (again.returncode, f"FAIL  {finding}" in again.stdout) == (1, True), again.stdout


def test_a_leak_in_rust_is_not_placed_in_its_standard_library(tmp_path):
    start(tmp_path, "Rust: valgrind")
    leak = "std::mem::forget(std::hint::black_box(vec![1u8; 24]));"
    line = plant(tmp_path / "main.rs", "fn parse(word: &str) -> Vec<f32> {", leak)
    finished = follow(tmp_path, "Rust: valgrind", only(["frame.empty/*/send"]))
    assert f"FAIL  memory leak at main.rs:{line} " in finished.stdout


def test_a_race_fails_a_soak(tmp_path):
    start(tmp_path, RACE)
    plant(tmp_path / "transport.go", "func (t *Transport) Close() {", GO_RACE)
    finished = shell(tmp_path, RECIPES[RACE].replace("conformance run", "conformance soak"))
    assert (finished.returncode, "FAIL  data race at transport.go" in finished.stdout) == (1, True)


@pytest.mark.parametrize("title", [ASAN, VALGRIND])
def test_an_abort_at_a_huge_count_is_no_finding(tmp_path, title):
    start(tmp_path, title)
    unchecked = "{ char *volatile p = malloc(4 * *count + 1); *p = 0; free(p); }"
    plant(tmp_path / "transport.c", "*count = load_word(header);", unchecked)
    cases = ["failure.huge-count/worker/recv-f*", "limit.huge-count/worker/recv-ffffffff"]
    finished = follow(tmp_path, title, only(cases))
    assert finished.returncode == 0, finished.stdout
    assert "warning: 1 case" in finished.stdout


def test_native_byte_order_fails_only_on_the_big_endian_machine(tmp_path):
    title = "Go: a big-endian machine"
    start(tmp_path, title)
    source = tmp_path / "transport.go"
    source.write_text(source.read_text().replace("binary.LittleEndian", "binary.NativeEndian"))
    cases = only(["frame.count-little-endian/worker/send-3"])
    assert follow(tmp_path, "Go: a 32-bit machine", cases).returncode == 0
    assert "the count is big-endian" in follow(tmp_path, title, cases).stdout
