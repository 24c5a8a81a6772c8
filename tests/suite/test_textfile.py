"""The limits on a user's files."""

import tomllib
from pathlib import Path

import pytest

from conformance.config.textfile import MOST_BYTES, parse_toml, read_text
from conformance.model.errors import NoVerdictError
from tests.command import ROOT

EXCESSES = {
    "arrays": ("a = " + "[" * 5000 + "]" * 5000, "nested deeper than the limit of 32"),
    "arrays on lines": ("a = " + "[" * 33 + "[ # ]\n" * 5000, "nested deeper"),
    "tables": ("a = " + "{b = " * 5000 + "1" + "}" * 5000, "nested deeper"),
    "key": ("a." * 30_000 + "a = 1", "more parts than the limit of 32"),
    "quoted key": ('\'=\' . "\\"," . ' * 5000 + "a = 1", "more parts"),
    "heading": ("[" + "a." * 30_000 + "a]", "more parts"),
    "after a string": ('a = {b = """x"""", ' + "a." * 5000 + "a = 1}", "more parts"),
    "integer": ("a = " + "9" * 5000, "longer than the limit of 200"),
    "hexadecimal": ("a = 0x" + "f_f" * 5000, "longer than the limit of 200"),
}


@pytest.mark.parametrize(("text", "said"), EXCESSES.values(), ids=EXCESSES)
def test_toml_past_a_limit_is_refused_in_one_line(text, said):
    with pytest.raises(NoVerdictError, match=rf"\Ac\.toml:2: .*{said}.*\Z"):
        parse_toml(f"first = 1\n{text}", Path("c.toml"))


def test_the_limits_leave_strings_comments_and_long_arrays_alone():
    wild = "[{a." * 100 + "9" * 300
    lines = [
        f'basic = "\\"{wild}" # {wild}',
        f"literal = '{wild}\\'",
        f'long = """\n"" {wild}\\"""\\\n{wild}"""""',
        f"long-literal = '''\n'' {wild}\n'''",
        f"numbers = [{'1.5, [2.5], ' * 100}]",
        f"{'a.' * 31}a = {'[' * 32}1.5{']' * 32}",
        (ROOT / "pyproject.toml").read_text(),
        *(f"[tool.many.t{n}]\nversion = 1.{n}" for n in range(3000)),
    ]
    text = "\n".join(lines)
    assert parse_toml(text, Path("pyproject.toml")) == tomllib.loads(text)


def test_a_file_may_be_as_large_as_the_limit(tmp_path):
    (tmp_path / "large").write_text("#" * MOST_BYTES)
    assert len(read_text(tmp_path / "large")) == MOST_BYTES


def test_an_endless_file_is_refused():
    with pytest.raises(NoVerdictError, match="/dev/zero: it is larger than the limit of 1 MiB"):
        read_text(Path("/dev/zero"))
