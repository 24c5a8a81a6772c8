"""The links between the Markdown pages, and from the code to them."""

import re

import pytest
from markdown_it import MarkdownIt

from tests.command import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def html_of(page):
    return MarkdownIt("js-default").render(page.read_text(encoding="utf-8"))


def anchors_of(page):
    """Return the anchors that GitHub makes of the page's headings."""
    headings = re.findall(r"<h\d>(.*?)</h\d>", html_of(page))
    return {re.sub(r"<.*?>|[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r'(?:href|src)="(?!https:)(.*?)"', html_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"docs/([\w-]+\.md)", html_of(ROOT / "README.md")))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")}


def test_the_code_names_only_pages_that_exist():
    folders = ("tcpreduce", "conformance", "benchmarks", "examples", "tests")
    for source in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        for page in re.findall(r"docs/[\w-]+\.md", source.read_text(encoding="utf-8")):
            assert (ROOT / page).exists(), source
