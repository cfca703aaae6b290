"""Jinja bodies: parsed in the host, and rendered only by a worker process.

Jinja's sandbox limits neither time nor memory, not even while it compiles (`{{ 9**(9**9) }}`). A process can be
limited and killed, and a thread cannot.
"""

from functools import lru_cache

import jinja2
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from skillrack.support import limits
from skillrack.support.errors import DiagnosticError
from skillrack.support.jsondata import JsonObject
from skillrack.support.text import replace_surrogates, shorten

ENVIRONMENT = ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined)
_compile = lru_cache(maxsize=64)(ENVIRONMENT.from_string)


def check(source: str, lines_before: int) -> set[str]:
    """Parse a template without evaluating it, and return the names that it reads.

    Raises:
        DiagnosticError: It is not valid. The line number adds `lines_before`, the lines of the file above the body.
    """
    hint = "Fix the template, or put literal braces between {% raw %} and {% endraw %}."
    try:
        tree = ENVIRONMENT.parse(source)
        for node in tree.find_all(nodes.Filter):
            if node.name not in ENVIRONMENT.filters:
                raise jinja2.TemplateSyntaxError(f"there is no filter {node.name!r}", node.lineno)
        return {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}
    except jinja2.TemplateSyntaxError as error:
        message = f"the Jinja template is not valid: {(error.message or '').rstrip('.')}."
        raise DiagnosticError("skill_bad_template", message, hint, lines_before + error.lineno) from None
    except (RecursionError, SyntaxError, ValueError):
        # Jinja leaves numbers to Python, which refuses very long ones and digits of other scripts.
        message = "the Jinja template is nested too deeply, or has a number that cannot be read."
        raise DiagnosticError("skill_bad_template", message, hint) from None


def render(source: str, values: JsonObject, absent: list[str]) -> dict[str, str]:
    """Return the `text` of a template, or an `error`. Only a worker process may call this."""
    # A declared argument that was left out is falsy and prints as nothing. Any other unknown name is an error.
    values |= {name: jinja2.Undefined(name=name) for name in absent}
    parts = []
    size = 0
    try:
        for part in _compile(source).generate(values):
            size += len(part) if part.isascii() else len(part.encode(errors="replace"))
            if size > limits.RENDER_BYTES:
                return {"error": f"its text is past the limit of {limits.format_size(limits.RENDER_BYTES)}"}
            parts.append(part)
    except MemoryError:
        return {"error": f"it needs more than the limit of {limits.format_size(limits.RENDER_MEMORY)} of memory"}
    except Exception as error:
        return {"error": shorten(f"{type(error).__name__}: {error}", 300)}
    return {"text": replace_surrogates("".join(parts))}
