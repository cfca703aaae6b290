"""The manual is complete, and agrees with the source. `make docs` checks the links inside it."""

import re
import tomllib

import pytest

import skillrack
from skillrack import extend, hosts, middleware, serve
from support import REPO

DOCS = REPO / "docs"
OUTSIDE_THE_SITE = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "benchmarks/README.md"]


def read(path):
    return (REPO / path).read_text(encoding="utf-8")


@pytest.mark.parametrize("name", OUTSIDE_THE_SITE)
def test_links_lead_somewhere(name):
    page = REPO / name
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", read(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_sites_navigation_has_exactly_the_pages():
    listed = re.findall(r"[\w/-]+\.md", str(tomllib.loads(read("zensical.toml"))["project"]["nav"]))
    assert sorted(listed) == sorted(page.relative_to(DOCS).as_posix() for page in DOCS.rglob("*.md"))


def test_the_index_links_to_every_page():
    indexes = {DOCS / "README.md", DOCS / "integrations/README.md"}
    linked = {index.parent / path for index in indexes for path in re.findall(r"\(([\w/-]+\.md)\)", read(index))}
    assert set(DOCS.rglob("*.md")) - linked == {DOCS / "README.md"}


def test_the_api_reference_has_every_public_name():
    packages = (skillrack, extend, hosts, middleware, serve)
    public = {f"{package.__name__}.{name}" for package in packages for name in package.__all__}
    assert public - set(re.findall(r"skillrack[\w.]*\w", read("docs/reference/api.md"))) == set()


def test_the_config_reference_has_every_key_of_a_server():
    from skillrack.sources.config.schema import ServerEntry

    assert [key for key in ServerEntry.model_fields if f"`{key}`" not in read("docs/reference/config.md")] == []


def test_the_changelog_has_an_entry_for_this_version():
    assert f"\n## {skillrack.__version__}\n" in read("CHANGELOG.md")


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/internals/architecture.md"])
def test_every_path_that_a_page_for_contributors_names_exists(page):
    named = re.findall(r"`([a-z_/]+(?:\.py|/))`", read(page))
    assert len(named) > 10
    assert [
        name for name in named if not any((root / name).exists() for root in (REPO, REPO / "loader/skillrack"))
    ] == []
