"""The cases, rules and docs agree, and each command imports only what it needs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from conformance.cases.registry import all_cases
from conformance.implementations.mutants.registry import all_mutants
from conformance.spec.rules import RULES
from tests.command import A_MUST, ROOT, greeting_then, run_command

RELEASED_IDS = Path(__file__).with_name("case_ids.txt").read_text().split()


def test_no_case_id_is_renamed_or_removed():
    assert set(RELEASED_IDS) - {case.id for case in all_cases()} == set()


def test_every_new_case_id_is_added_to_the_list():
    assert {case.id for case in all_cases()} - set(RELEASED_IDS) == set()


def test_ids_are_safe_in_a_shell_and_a_glob():
    shape = re.compile(r"[a-z]+\.[a-z0-9-]+/(coordinator|worker|world)/[a-z0-9-]+")
    assert [case.id for case in all_cases() if not shape.fullmatch(case.id)] == []


def test_every_rule_has_a_case_and_a_planted_fault():
    assert {case.rule.id for case in all_cases()} == set(RULES)
    assert {mutant.rule for mutant in all_mutants().values()} == {*RULES, None}


def test_the_protocol_page_has_exactly_the_rules():
    page = (ROOT / "docs/protocol.md").read_text()
    rows = re.findall(r"^\| `(\S+)` \| (must|should) \| (.*) \|$", page, re.MULTILINE)
    assert rows == [(rule.id, rule.level, rule.text) for rule in RULES.values()]


def test_the_rules_command_lists_rules_and_cases(tmp_path):
    rules = run_command(tmp_path, "rules").output.splitlines()
    assert [line.split()[:2] for line in rules] == [
        [rule.id, rule.level] for rule in RULES.values()
    ]
    assert sorted(run_command(tmp_path, "rules", "--cases").output.split()) == sorted(RELEASED_IDS)


@pytest.mark.parametrize(
    ("loading", "forbidden"),
    [
        (
            "import conformance.cli.judging; import conformance.cases.registry as registry;"
            "registry.all_cases()",
            "tcpreduce",
        ),
        (
            "import conformance.implementations.mutants.adapter",
            "tcpreduce",
        ),
        ("import tcpreduce", "conformance"),
        ("import tcpreduce", "pytest"),
    ],
)
def test_the_judge_and_the_reference_are_independent(loading, forbidden):
    check = f"import sys; {loading}; print({forbidden!r} in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "False\n"


HEAVY = {"pytest", "hypothesis", "jinja2", "numpy", "rich", "psutil"}


@pytest.mark.parametrize(
    ("words", "needed"),
    [
        (["--version"], set()),
        (["--help"], set()),
        (["rules"], {"numpy", "psutil"}),
        (["decode", "absent.pcap"], {"numpy", "rich"}),
        (["run", "--case", A_MUST], {"numpy", "psutil", "pytest", "rich"}),
    ],
    ids=["version", "help", "rules", "decode", "run"],
)
def test_a_command_loads_only_the_libraries_that_it_needs(tmp_path, words, needed):
    check = (
        "import atexit, sys; from conformance.cli import main;"
        "atexit.register(lambda: print(*sys.modules)); main(sys.argv[1:])"
    )
    command = [sys.executable, "-c", check, *words]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert HEAVY & set(printed.splitlines()[-1].split()) == needed


def test_adapters_do_not_inherit_the_suites_own_setting_for_numpy(tmp_path):
    adapter = greeting_then(tmp_path, 'echo "@error threads=$OPENBLAS_NUM_THREADS."')
    flags = ["-n1", "--case", A_MUST, "--case=info.worker-world-size"]
    environment = {"OPENBLAS_NUM_THREADS": "2"}
    finished = run_command(tmp_path, "run", *flags, "--", adapter, environment=environment)
    assert [problem["seen"].split()[-1] for problem in finished.problems] == ["threads=2."] * 4
