"""The only use of LangGraph's internals: the text of its answer to an unknown tool, which has no error code.

If the text changes, a model gets LangGraph's answer instead of ours, and nothing else is affected.
A contract test covers the text, and pyproject.toml has an upper bound on `langgraph-prebuilt`, which holds it.
"""

from langchain_core.messages import ToolMessage


def is_unknown_tool_error(message: object, tool_name: str) -> bool:
    return isinstance(message, ToolMessage) and message.text.startswith(f"Error: {tool_name} is not a valid tool")
