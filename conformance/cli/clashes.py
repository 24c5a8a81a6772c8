"""Refusing, before a run, an output that would replace an input or another output."""

import argparse
import re
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import combinations
from pathlib import Path

from conformance.cli.inputs import Input, inputs_of
from conformance.cli.outputs import tried_out
from conformance.model.errors import NoVerdictError

# How each kind of file that the command writes begins.
_OLD_OUTPUT = re.compile(
    rb'\{\n  "schema": 1,\n  "(implementation|results|ranks)"'
    rb'|<\?xml .*\n<testsuites name="tcpreduce-conformance"'
    rb"|## \S+ tcpreduce (conformance|interop) of "
    rb"|\s*<!doctype html>(?s:.*) - tcpreduce conformance</title>"
)
_BEGINNING = 4096


def require_harmless(
    options: argparse.Namespace, reports: Sequence[Path], listing: Path | None = None
) -> None:
    """`listing` is a known-failures list to write, which may be one that the user gave."""
    outputs = [*reports, *([listing] if listing else [])]
    inputs = list(inputs_of(options)) if outputs else []
    with ExitStack() as stack:
        # While they all exist, the file system itself says which names are one file.
        for path in outputs:
            stack.enter_context(tried_out(path))
        for first, second in combinations(outputs, 2):
            if _is_same(first, second) and not first.is_char_device():
                also = "" if first == second else f", also as {second}"
                hint = "each output needs a file of its own"
                raise NoVerdictError(f"{first} is given twice{also}", hint)
        for path in reports:
            _require_apart(path, inputs)
        if listing:
            _require_apart(listing, [it for it in inputs if not it.may_be_list])


def _require_apart(output: Path, inputs: Sequence[Input]) -> None:
    for it in inputs if output.is_file() else []:
        if _is_same(output, it.path) and not (it.is_guess and _is_old_output(output)):
            cause = f"{output} is given twice: as an output, and it is {it.role}"
            raise NoVerdictError(cause, "write the output to another file")


def _is_same(first: Path, second: Path) -> bool:
    with suppress(OSError, ValueError):
        return first.samefile(second)
    return False


def _is_old_output(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return bool(_OLD_OUTPUT.match(file.read(_BEGINNING)))
    return False
