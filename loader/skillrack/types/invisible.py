"""Unicode tag characters. No editor shows them and models read them, so they can hide instructions from a reviewer."""

import re
from typing import Any

_TAG = re.compile("[\U000e0000-\U000e007f]")
# The flags of England, Scotland and Wales are the only standard use of tags, so they stay.
_FLAGS = "|".join("".join(chr(0xE0000 + ord(letter)) for letter in code) for code in ("gbeng", "gbsct", "gbwls"))
_FLAG_OR_TAGS = re.compile(f"(\U0001f3f4(?:{_FLAGS})\U000e007f)|{_TAG.pattern}+")


def remove_tag_characters(value: Any) -> Any:
    """Text or JSON data without them, in keys too. A value that has none is returned as the same object."""
    if isinstance(value, str):
        if value.isascii() or not _TAG.search(value):
            return value
        cleaned = _FLAG_OR_TAGS.sub(r"\1", value)
        return value if cleaned == value else cleaned
    if isinstance(value, dict):
        cleaned_dict = {remove_tag_characters(key): remove_tag_characters(item) for key, item in value.items()}
        return value if cleaned_dict == value else cleaned_dict
    if isinstance(value, list):
        cleaned_list = [remove_tag_characters(item) for item in value]
        return value if cleaned_list == value else cleaned_list
    return value
