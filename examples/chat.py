"""A terminal agent for any OpenAI-compatible endpoint. It uses ./skills and ./mcp_config.json, and follows edits.

    pip install openai
    OPENAI_BASE_URL=http://localhost:11434/v1 OPENAI_API_KEY=unused MODEL=qwen3 python chat.py

"/" lists the skills, "/name text" runs one, and Ctrl-D ends the chat.
"""

import os
import sys
from contextlib import suppress

from openai import APIError, OpenAI, omit

from skillrack import Policy, Registry, ask_in_terminal
from skillrack.hosts import openai_chat

MAX_STEPS = 25


def show(text):
    print("".join(c for c in text if c.isprintable() or c in "\n\t"))  # No escape codes for the terminal to obey.


def expand(commands, line):
    """The prompt that a slash command stands for, or None."""
    name, _, text = line[1:].partition(" ")
    if (skill := commands.get(name)) is None:
        return show("\n".join(f"/{s.name}  {s.description[:70]}" for s in commands.tools() if s.kind == "skill"))
    parameters = skill.input_schema["properties"]
    key = "arguments" if "arguments" in parameters else next(iter(parameters), None)
    result = commands.call_sync(name, {key: text} if key and text else {})
    return show(result.text) if result.is_error else result.text if key else f"{result.text}\n\n{text}"


def respond(view, messages):
    for _ in range(MAX_STEPS):
        reply = client.chat.completions.create(model=model, messages=messages, tools=openai_chat.tools(view) or omit)
        answers = openai_chat.run_sync(view, reply)
        messages += [reply.choices[0].message, *answers]
        if not answers:
            return reply.choices[0].message.content or ""
    return f"Stopped after {MAX_STEPS} steps."


model = os.environ.get("MODEL") or sys.exit("Set MODEL to the name of a model at your endpoint.")
client = OpenAI()
messages = []
config = "mcp_config.json" if os.path.exists("mcp_config.json") else None
with Registry(skills="skills", config=config, approve=ask_in_terminal) as rack, suppress(EOFError, KeyboardInterrupt):
    commands = rack.view(invoker="user", policy=Policy(allow="kind:skill"))
    while True:
        line = input("> ").strip()
        if prompt := expand(commands, line) if line.startswith("/") else line:
            messages.append({"role": "user", "content": prompt})
            try:
                show(respond(rack, messages))
            except APIError as error:
                show(f"The request failed: {error}")
