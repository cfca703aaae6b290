import re
import subprocess
import sys

import pytest

import skillrack
from skillrack import extend, hosts, middleware, serve
from support import REPO, system_tool
from support.docs import blocks, run_page
from support.models import model_folder

PAGES = sorted([REPO / "README.md", *(REPO / "docs").rglob("*.md")])
# These and the pages on hosts need a model or a test runner, and run in tests/hosts.
GUIDES = ("tutorial.md", "testing.md")
RUNNABLE = [page for page in PAGES if page.parent.name == "docs" and page.name not in GUIDES and blocks(page)]


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_the_python_blocks_run_in_a_new_project(page, tmp_path):
    subprocess.run([sys.executable, "-m", "skillrack", "init"], cwd=tmp_path, check=True, capture_output=True)
    for number, skill in enumerate(blocks(page, "markdown")):
        (tmp_path / f"skills/{number}").mkdir()
        (tmp_path / f"skills/{number}/SKILL.md").write_text(skill)
    if page.name == "config.md":
        (tmp_path / "mcp_config.json").write_text(blocks(page, "json")[0])
    if page.name == "sandbox.md":
        system_tool("bwrap")
    if page.name == "search.md":
        model_folder()
    run_page(page, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_every_public_name_and_server_key_is_documented():
    from skillrack.sources.config.schema import ServerEntry

    api, config = ((REPO / "docs" / name).read_text() for name in ("api.md", "config.md"))
    public = [name for package in (skillrack, extend, hosts, middleware, serve) for name in package.__all__]
    members = [name for owner in (skillrack.Registry, skillrack.Tenant) for name in dir(owner) if name[0] != "_"]
    assert [name for name in public + members if not re.search(rf"[` .]{name}[`(]", api)] == []
    assert [key for key in ServerEntry.model_fields if f"`{key}`" not in config] == []


def test_the_readme_links_to_every_page():
    readme = (REPO / "README.md").read_text()
    assert [page.name for page in (REPO / "docs").glob("*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_changelog_has_an_entry_for_this_version():
    assert f"\n## {skillrack.__version__}\n" in (REPO / "CHANGELOG.md").read_text()


def test_every_path_that_the_architecture_names_exists():
    files = [path.as_posix() + "/" * path.is_dir() for path in (*REPO.glob("*"), *REPO.glob("[!.]*/**/*"))]
    named = re.findall(r"`([a-z_/]+(?:\.py|/))`", (REPO / "docs/architecture.md").read_text())
    assert len(named) > 30
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []
