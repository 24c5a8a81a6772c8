"""Maps the flag of each report format to the function that renders it."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from conformance.model.results import Run


def _renderer(module: str) -> Callable[["Run"], str]:
    """Import the module on first use: most commands write no report, and Jinja loads slowly."""
    return lambda run: str(importlib.import_module(f"conformance.reports.{module}").render(run))


RENDERERS = {
    "json": _renderer("json_report"),
    "junit": _renderer("junit"),
    "markdown": _renderer("markdown"),
    "html": _renderer("html"),
}
