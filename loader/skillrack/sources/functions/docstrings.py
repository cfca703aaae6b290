"""What a function's docstring tells a model."""

import re

import docstring_parser

_TITLES = "Args|Arguments|Parameters|Params|Returns|Yields|Raises"
# The sections that the schemas replace, in the Google, NumPy and Sphinx styles. Any other, such as a warning, stays.
_SCHEMA_SECTIONS = re.compile(
    rf"^(?:(?:{_TITLES}):[ \t]*|:(?:param|type|returns?|rtype|raises)\b.*)\n(?:[ \t].*\n|\n)*+"
    rf"|^(?:{_TITLES})\n-{{3,}}\n(?:(?!.+\n-{{3,}}\n).*\n)*+",
    re.MULTILINE,
)


def read(docstring: str) -> tuple[str, dict[str, str | None]]:
    """Return the tool's description, and the description of each parameter."""
    parameters = {each.arg_name.lstrip("*"): each.description for each in docstring_parser.parse(docstring).params}
    return _SCHEMA_SECTIONS.sub("", docstring + "\n").strip(), parameters
