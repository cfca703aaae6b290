"""A terminal assistant that works on one folder, in a sandbox. See docs/guides/assistant.md.

MODEL=... python assistant.py FOLDER [--allow HOSTNAME] [--key VARIABLE]
"""

import argparse
import os
from contextlib import suppress
from pathlib import Path

from anthropic import Anthropic, APIError

from skillrack import Policy, Registry, Sandbox, ask_in_terminal
from skillrack.hosts import anthropic

HOME = Path("~/.assistant").expanduser()  # This is outside the workspace, so no command can add a server or a plugin.
PACKAGES = ["defusedxml", "lxml", "matplotlib", "openpyxl", "pandas", "pdf2image", "pypdf", "pytest", "reportlab"]
# The sandbox confines these tools. Other packages, new destinations and servers' writes still need approval.
POLICY = Policy(auto_approve=["run_command", "run_skill_script", "write_file", "edit_file"])
MAX_STEPS = 50


def make_registry(folder, home=HOME, allow=(), keys=(), approve=ask_in_terminal):
    """Commands can change `folder`, reach the hostnames in `allow`, and read the variables named in `keys`."""
    own_skills = Path(folder).resolve() / "skills"
    for path in (own_skills, home / "skills", home / "plugins"):
        path.mkdir(parents=True, exist_ok=True)
    env = {name: os.environ[name] for name in keys}
    tools = {"shell": True, "files": True, "install": True}
    sandbox = Sandbox(folder, allow, env=env, writable=[own_skills], packages=PACKAGES, **tools)
    sources = {"skills": [home / "skills", own_skills], "plugins": home / "plugins"}
    return Registry(**sources, config=[*home.glob("mcp_config.json")], sandbox=sandbox, policy=POLICY, approve=approve)


def show(text, end="\n"):
    print("".join(c for c in text if c.isprintable() or c in "\n\t"), end=end, flush=True)  # No escape codes.


def respond(client, chat, messages):
    for _ in range(MAX_STEPS):
        request = {"system": chat.instructions(), "tools": anthropic.tools(chat), "messages": messages}
        with client.messages.stream(model=os.environ["MODEL"], max_tokens=16_000, **request) as stream:
            for text in stream.text_stream:
                show(text, end="")
            reply = stream.get_final_message()
        show("".join(f"\n[{block.name}]" for block in reply.content if block.type == "tool_use"))
        answers = anthropic.run_sync(chat, reply)  # These hold the images and PDFs that the model has opened.
        messages += [{"role": "assistant", "content": reply.content}, *answers]
        if not answers:
            return
    show(f"Stopped after {MAX_STEPS} steps.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("--allow", action="append", default=[], metavar="HOSTNAME")
    parser.add_argument("--key", action="append", default=[], metavar="VARIABLE", dest="keys")
    options = parser.parse_args()
    if not os.path.isdir(options.folder) or set(options.keys) - os.environ.keys():
        parser.error("the folder must exist, and each --key must be a variable that is set")
    with make_registry(**vars(options)) as registry, suppress(EOFError, KeyboardInterrupt):
        client, chat, messages = Anthropic(), registry.conversation(), []
        while True:
            if line := input("> ").strip():
                chat.add_user_message(line)
                messages.append({"role": "user", "content": line})
                try:
                    respond(client, chat, messages)
                except APIError as error:
                    show(f"The request failed: {error}")
