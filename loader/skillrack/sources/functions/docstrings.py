"""What a function's docstring tells a model."""

import re

import docstring_parser

_TITLES = "Args|Arguments|Parameters|Params|Returns|Yields|Raises"
# The sections that the schemas stand for, in the Google, NumPy and Sphinx styles. Any other, such as a warning, stays.
_IN_THE_SCHEMAS = re.compile(
    rf"^(?:(?:{_TITLES}):[ \t]*|:(?:param|type|returns?|rtype|raises)\b.*)\n(?:[ \t].*\n|\n)*+"
    rf"|^(?:{_TITLES})\n-{{3,}}\n(?:(?!.+\n-{{3,}}\n).*\n)*+",
    re.MULTILINE,
)


def read(docstring: str) -> tuple[str, dict[str, str | None]]:
    """The tool's description, and each parameter's."""
    parameters = {each.arg_name: each.description for each in docstring_parser.parse(docstring).params}
    return _IN_THE_SCHEMAS.sub("", docstring + "\n").strip(), parameters
