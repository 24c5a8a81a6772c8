"""What a conftest.py or a script assigns to other modules before any fixture has run.

Its source shows that, even where a comparison with a fresh import cannot.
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
    """Each with its owner and last step, and its path if it starts at a module."""
    scripts = [name for name in list(sys.modules) if name.endswith(("conftest", "__main__"))]
    for names in [shapes.attributes_of(sys.modules[name]) for name in scripts]:
        for first, *steps in _targets_in(names.get("__file__")):
            with suppress(LookupError, AttributeError, TypeError):
                root = names[first] if first in names else sys.modules[first]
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
    """Those outside any function but a hook or `main`."""
    return [
        target
        for statement in startup.statements_in(file)
        if getattr(statement, "name", "main").startswith(("pytest_", "main"))
        for node in ast.walk(statement)
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)
        if (target := _target(node))
    ]


def _target(node: ast.expr) -> Path | None:
    match node:
        case ast.Name(name):
            return (name,)
        case ast.Attribute(owner, name) if path := _target(owner):
            return (*path, name)
        case ast.Subscript(owner, ast.Constant(key)) if path := _target(owner):
            return (*path, (key,))
    return None
