"""The reports that can be written to a file, by the name of their flag."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from conformance.model.results import Run


def _renderer(module: str) -> Callable[["Run"], str]:
    """It loads its module on first use, since most commands write no report and Jinja is slow."""
    return lambda run: str(importlib.import_module(f"conformance.reports.{module}").render(run))


RENDERERS = {
    "json": _renderer("json_report"),
    "junit": _renderer("junit"),
    "markdown": _renderer("markdown"),
    "html": _renderer("html"),
}
