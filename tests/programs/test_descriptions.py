"""What a compact view tells a model about its tools: the overview, and signatures in a code view."""

import random

import pytest

from skillrack import Policy, Registry, tool
from support import write_skill

TEXT = {"type": "string"}
NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}}


def function(name, schema=None):
    return tool(lambda **arguments: None, name=name, description="Do it.", input_schema=schema or {"type": "object"})


def searched(name, schema, policy=None):
    with Registry(tools=[function(name, schema)], policy=policy) as registry:
        return registry.view(code=True).call_sync("search_tools", {"query": name}).text


@pytest.mark.parametrize(
    ("field", "written"),
    [
        ({"type": "integer", "default": 5}, "int = 5"),
        ({"type": ["string", "null"]}, "str | None = ..."),
        ({"enum": ["a", 1]}, "Literal['a', 1] = ..."),
        ({"anyOf": [{"type": "array", "items": TEXT}, {"type": "boolean"}]}, "list[str] | bool = ..."),
        ({"type": "object", "additionalProperties": {"type": "number"}}, "dict[str, float] = ..."),
        ({"properties": {"a": TEXT, "b": TEXT}, "required": ["a"]}, '{"a": str, "b": NotRequired[str]} = ...'),
        ({"$ref": "#/$defs/Node"}, '{"next": NotRequired[Any]} = ...'),
        (True, "Any = ..."),
    ],
)
def test_a_search_result_is_a_python_signature(field, written):
    schema = {"properties": {"id": TEXT, "x": field}, "required": ["id"], "$defs": {"Node": NODE}}
    assert searched("find", schema) == f'async def find(*, id: str, x: {written}) -> Any:\n    """Do it."""'


@pytest.mark.parametrize(("name", "field"), [("find-it", "a"), ("find", "from"), ("sorted", "a")])
def test_a_tool_that_is_no_python_function_is_shown_with_call_tool(name, field):
    schema = {"properties": {field: TEXT}, "required": [field]}
    assert searched(name, schema).startswith(f'await call_tool("{name}", {{"{field}": str}})')


def test_a_signature_keeps_descriptions_and_constraints_but_no_hidden_argument():
    row = {"properties": {"n": {"type": "integer", "description": "How many.", "maximum": 9}}}
    schema = {"properties": {"rows": {"type": "array", "items": row}, "secret": TEXT}}
    text = searched("find", schema, Policy(hidden_arguments={"find": "secret"}))
    assert "rows[].n: How many. (maximum=9)" in text
    assert "secret" not in text


def test_references_cannot_make_a_signature_huge():
    levels = {f"L{n}": {"properties": {key: {"$ref": f"#/$defs/L{n + 1}"} for key in "abcd"}} for n in range(12)}
    text = searched("find", {"properties": {"x": {"$ref": "#/$defs/L0"}}, "$defs": levels | {"L12": TEXT}})
    assert text.startswith("async def find(")
    assert len(text) < 20_000


def overview(folder, functions):
    with Registry(skills=folder, tools=[function(f"function_{n}") for n in range(functions)], watch=False) as registry:
        return registry.view(compact=True).get("search_tools").description


def test_skills_get_descriptions_before_functions_get_more_names(tmp_path):
    write_skill(tmp_path, "pdf", description="Merge and split PDF files.")
    write_skill(tmp_path, "wordy", description="Write reports. " * 60)
    text = overview(tmp_path, 1000)
    assert "pdf (Merge and split PDF files.), wordy (Write reports. Write" in text
    assert "function_0" in text


def test_the_overview_keeps_its_budget_and_names_every_skill_that_fits(tmp_path):
    choose = random.Random(4)
    for count in (1, 10, 40, 120):
        for number in range(count):
            write_skill(tmp_path, f"skill-{number}", description="Do " + "a task " * choose.randrange(1, 140))
        text = overview(tmp_path, choose.choice([0, 5, 500]))
        assert len(text) < 3200
        assert text.count("skill-") == count
        assert text.count("(Do a task") >= min(count, 20)
