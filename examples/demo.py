"""A tour of skillrack: `make demo`. It works on a copy of the skills, in a temporary folder."""

import asyncio
import shutil
import tempfile
import textwrap
import time
from pathlib import Path

from skillrack import CatalogChanged, Registry, View, tool

EXAMPLES = Path(__file__).resolve().parent


@tool(read_only=True)
def count_words(text: str) -> int:
    """Count the words in a text."""
    return len(text.split())


async def call(view: View, name: str, /, **arguments: object) -> None:
    result = await view.call(name, arguments)
    answer = f"{result.error.code}: {result.error.message}" if result.error else result.text.splitlines()[0]
    print(f"   {name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})\n     -> {answer}")


async def edit_live(registry: Registry, skill: Path) -> None:
    changed = asyncio.Event()
    registry.subscribe(lambda event: isinstance(event, CatalogChanged) and changed.set())
    began = time.perf_counter()
    text = skill.read_text(encoding="utf-8")
    skill.write_text(text.replace("{{url}}", "{{url}}, answer in {{language}}."), encoding="utf-8")
    await asyncio.wait_for(changed.wait(), 30)
    print(f"   Added {{{{language}}}} to SKILL.md. It was live after {(time.perf_counter() - began) * 1000:.0f} ms.")


async def main(folder: Path) -> None:
    skills = shutil.copytree(EXAMPLES.parent / "skills", folder / "skills")
    notes = {
        "command": "${python}",
        "args": [str(EXAMPLES / "notes_server.py")],
        "env": {"NOTES_DIR": str(folder / "notes")},
    }
    async with Registry(skills=skills, config={"servers": {"notes": notes}}, tools=[count_words]) as registry:
        print("1. Skills, an MCP server's tools and a Python function, in one registry")
        for each in registry.tools():
            print(f"   {each.name:<20}{each.kind:<9}{textwrap.shorten(each.description, 48, placeholder='...')}")

        print("\n2. One way to call them all")
        await call(registry, "summarize-url", url="https://example.com")
        await call(registry, "notes__write_note", name="todo", text="Buy milk")
        await call(registry, "count_words", text="one registry, one checkpoint")

        print("\n3. A destructive call is stopped, and the note is still there")
        await call(registry, "notes__delete_note", name="todo")
        await call(registry, "notes__read_note", name="todo")

        print("\n4. With an approver that says yes, it runs")
        await call(registry.view(approve=lambda request: True), "notes__delete_note", name="todo")

        print("\n5. An edit to a skill goes live, with no restart")
        await edit_live(registry, skills / "summarize-url" / "SKILL.md")
        await call(registry, "summarize-url", url="https://example.com", language="French")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch)))
