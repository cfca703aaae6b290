"""Each page of the manual, followed in a new project."""

import pytest

from support import REPO, system_tool
from support.manual import blocks, follow, shell

DOCS = REPO / "docs"
# The integrations and the tutorial need a model, and are followed in tests/hosts.
PAGES = [
    page
    for page in [REPO / "README.md", *sorted(DOCS.glob("*/*.md"))]
    if page.parent.name != "integrations" and page.name != "tutorial.md"
]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page) or blocks(page, "console")],
    ids=lambda page: page.relative_to(REPO).as_posix(),
)
def test_the_examples_run_as_pasted_and_print_what_the_page_shows(page, tmp_path):
    text = page.read_text(encoding="utf-8")
    if "Sandbox(" in text or '"sandbox"' in text:
        system_tool("bwrap")
    assert shell("skillrack init", tmp_path).returncode == 0
    follow(page, tmp_path)
