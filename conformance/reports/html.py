"""Renders the HTML report, a single self-contained page, from the files in html_page/."""

import base64
import hashlib
from functools import partial
from importlib.resources import files

from jinja2 import Environment, FunctionLoader, StrictUndefined

from conformance.model.results import Run
from conformance.reports import capture, summary
from conformance.reports.escaping import printable
from conformance.reports.text import rule_words
from conformance.reports.transcript import entry, transcript


def render(run: Run) -> str:
    environment = Environment(
        loader=FunctionLoader(_read_part),
        autoescape=True,
        finalize=_printable_if_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(
        capture=capture, entry=entry, transcript=transcript, rule_words=rule_words
    )
    style, script = _read_part("page.css"), _read_part("page.js")
    return environment.get_template("page.html.jinja").render(
        run=run,
        summary=summary,
        tone=partial(summary.tone, run),
        anchors={result.case: f"case-{index}" for index, result in enumerate(run.results)},
        style=style,
        script=script,
        # In case escaping fails, the browser may use only this style and script, and fetch nothing.
        policy=f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}",
    )


def _read_part(name: str) -> str:
    return (files("conformance.reports") / "html_page" / name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _printable_if_text(value: object) -> object:
    # A macro returns Markup, a subclass of str. As a plain str it would be escaped a second time.
    return printable(value) if type(value) is str else value
