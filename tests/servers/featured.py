"""A server on the SDK with instructions, resources, prompts and skills. As a program it serves stdio.

Its argument is a label that every text repeats, so that two of them can be told apart.
"""

import sys

from mcp.extensions.skills.server import Skills
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.prompts.base import AssistantMessage, UserMessage
from mcp_types import CallToolResult, Completion, Icon, ResourceLink, TextContent, ToolAnnotations

ICONS = [Icon(src="https://example.com/icon.png", mime_type="image/png", sizes=["48x48"])]
SKILL_FILES = {
    "pdf/SKILL.md": b"---\nname: pdf\ndescription: Fill in forms.\nallowed-tools: Bash\n---\nRead the guide.\n",
    "pdf/references/guide.md": b"Use a pen.",
    "pdf/data.bin": b"\xff\x00",
    "deploy/SKILL.md": b"---\nname: deploy\ndescription: Ship.\ndisable-model-invocation: true\n---\nShip it.\n",
    "deploy/steps.md": b"Step one.",
}


def build(label="one", without_skills=False):
    server = MCPServer(
        "featured",
        instructions=f"Use {label} with care.",
        log_level="CRITICAL",
        extensions=[] if without_skills else [Skills(SKILL_FILES)],
    )
    read_only = ToolAnnotations(read_only_hint=True)

    @server.resource("notes://today", title="Today", description="The note.", mime_type="text/plain", icons=ICONS)
    def today() -> str:
        return f"Milk from {label}"

    @server.resource("notes://photo", mime_type="application/octet-stream")
    def photo() -> bytes:
        return b"\x00\x01\xfe"

    @server.resource("notes://day/{day}", description="A day's note.")
    def day(day: str) -> str:
        return f"{day} from {label}"

    @server.prompt(title="Review", description="Review some code.", icons=ICONS)
    def review(code: str, tone: str = "kind") -> list:
        return [UserMessage(f"Review {code} for {label}."), AssistantMessage(f"I will be {tone}.")]

    @server.completion()
    async def complete(ref, argument, context):
        return Completion(values=[f"{argument.value}-{label}-{argument.name}", *(context.arguments if context else ())])

    @server.tool(annotations=read_only, icons=ICONS)
    def link() -> CallToolResult:
        content = [TextContent(text="See:"), ResourceLink(name="Monday", uri="notes://day/monday")]
        return CallToolResult(content=content, meta={"com.example/trace": label})

    @server.tool(annotations=read_only)
    async def touch(uri: str, context: Context) -> None:
        await context.notify_resource_updated(uri)

    @server.tool(annotations=read_only)
    async def grow(context: Context) -> None:
        server.prompt(name="grown")(lambda: "New.")
        server.resource("notes://grown", name="grown")(lambda: "New.")
        await context.notify_prompts_changed()
        await context.notify_resources_changed()

    return server


if __name__ == "__main__":
    build(*sys.argv[1:]).run()
