"""The reports that can be written to a file, by the name of their flag."""

from collections.abc import Callable

from conformance.model.results import Run
from conformance.reports import html, json_report, junit, markdown

RENDERERS: dict[str, Callable[[Run], str]] = {
    "json": json_report.render,
    "junit": junit.render,
    "markdown": markdown.render,
    "html": html.render,
}
