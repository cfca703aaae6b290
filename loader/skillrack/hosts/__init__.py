"""A view, in the shapes of a model provider or an agent framework.

Providers (`anthropic`, `gemini`, `openai_chat`, `openai_responses`) need no SDK. Each framework's module
(`langchain`, `openai_agents`, `pydantic_ai`) imports that framework, and so is loaded only when it is asked for.
"""

from importlib import import_module
from types import ModuleType

from skillrack.hosts import anthropic, gemini, openai_chat, openai_responses
from skillrack.hosts.dialect import Objection
from skillrack.types.tool import Tool

__all__ = ["Objection", "anthropic", "gemini", "objections", "openai_chat", "openai_responses"]

_FRAMEWORKS = ("langchain", "openai_agents", "pydantic_ai")


def objections(tool: Tool) -> list[Objection]:
    """One for each provider that would not take `tool` as it is."""
    providers = (anthropic.PROVIDER, gemini.PROVIDER, openai_chat.PROVIDER, openai_responses.PROVIDER)
    return [objection for provider in providers if (objection := provider.dialect.translate(tool).objection)]


def __getattr__(name: str) -> ModuleType:
    if name in _FRAMEWORKS:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
