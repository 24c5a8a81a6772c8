"""Finds the assignments to attributes and items in the source of a conftest.py or a script.

A comparison with a fresh import cannot tell whether a value such as a pid was assigned, since the
value differs between imports anyway. The source shows the assignment.
"""

import ast
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from types import ModuleType

from conformance.testing import shapes, startup
from conformance.testing.shapes import Path, Step


def assignments() -> Iterator[tuple[Path | None, object, Step]]:
    """Yield the path, the owner and the last step of each assignment's target.

    The path starts at the last module on the way to the target, and is None if there is no module.
    """
    scripts = [name for name in list(sys.modules) if name.endswith(("conftest", "__main__"))]
    for namespace in [shapes.attributes_of(sys.modules[name]) for name in scripts]:
        for first, *steps in _targets_in(namespace.get("__file__")):
            with suppress(LookupError, AttributeError, TypeError):
                root = namespace[first] if first in namespace else sys.modules[first]
                path = None
                owners = [root]
                for step in steps[:-1]:
                    owners.append(shapes.follow(owners[-1], step))
                for index, owner in enumerate(owners):
                    if issubclass(type(owner), ModuleType):
                        path = (shapes.module_of(owner), *steps[index:])
                yield path, owners[-1], steps[-1]


@cache
def _targets_in(file: str | None) -> list[Path]:
    """Return the targets that the file assigns at top level, in a pytest hook or in `main`."""
    return [
        target
        for statement in startup.statements_in(file)
        if not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        or statement.name.startswith(("pytest_", "main"))
        for node in ast.walk(statement)
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)
        if (target := _target(node))
    ]


def _target(node: ast.expr) -> Path | None:
    """Return a target such as `a.b[0]` as a path, or None if a part of it is computed."""
    match node:
        case ast.Name(name):
            return (name,)
        case ast.Attribute(owner, name) if path := _target(owner):
            return (*path, name)
        case ast.Subscript(owner, ast.Constant(key)) if path := _target(owner):
            return (*path, (key,))
    return None
