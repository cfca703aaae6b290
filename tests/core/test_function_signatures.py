"""Every kind of signature that pydantic supports, and every way to wrap a function."""

import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import ipaddress
import json
import math
import pathlib
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Final, Generic, Literal, NamedTuple, NewType, NotRequired, TypeVar, Unpack

import pydantic
import pytest
from pydantic import AliasChoices, AliasPath, BaseModel, Field
from typing_extensions import TypeAliasType, TypedDict

from skillrack import Context, Policy, Registry, tool

T = TypeVar("T")
DAY = datetime.date(2026, 1, 2)


@dataclasses.dataclass
class Box:
    width: int
    made: datetime.date = DAY


@pydantic.dataclasses.dataclass
class CheckedBox:
    width: int = Field(gt=0)


class Crate(TypedDict):
    width: int
    made: NotRequired[datetime.date]


class Pair(NamedTuple):
    width: int
    made: datetime.date = DAY


class Color(enum.Enum):
    RED = "red"


class Tree(BaseModel):
    children: list["Tree"] = []


class Page(BaseModel, Generic[T]):
    items: list[T]


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Aliased(BaseModel):
    user_name: str = Field(alias="userName")


@dataclasses.dataclass
class Shelf:
    item: Box
    crates: list[Crate]


HINTS = {
    "dataclass": (Box, {"width": 2}, Box(2)),
    "pydantic dataclass": (CheckedBox, {"width": 2}, CheckedBox(2)),
    "nested dataclass": (Shelf, {"item": {"width": 1}, "crates": [{"width": 2}]}, Shelf(Box(1), [{"width": 2}])),
    "list of dataclasses": (list[Box] | None, [{"width": 2}], [Box(2)]),
    "TypedDict": (Crate, {"width": 2, "made": "2026-01-02"}, {"width": 2, "made": DAY}),
    "NamedTuple": (Pair, [2, "2026-01-02"], Pair(2)),
    "enum": (Color, "red", Color.RED),
    "recursive model": (Tree, {"children": [{}]}, Tree(children=[Tree()])),
    "generic model": (Page[Box], {"items": [{"width": 2}]}, Page[Box](items=[Box(2)])),
    "root model": (pydantic.RootModel[list[int]], [1], pydantic.RootModel[list[int]]([1])),
    "aliased model": (Aliased, {"userName": "a"}, Aliased(userName="a")),
    "tagged union": (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "dog"}, Dog(kind="dog")),
    "type alias": (TypeAliasType("Boxes", list[Box]), [{"width": 2}], [Box(2)]),
    "NewType": (NewType("UserId", int), 7, 7),
    "TypeVar": (T, [7], [7]),
    "tuple": (tuple[int, datetime.date], [1, "2026-01-02"], (1, DAY)),
    "set": (frozenset[int], [1], frozenset({1})),
    "deque": (collections.deque[int], [1], collections.deque([1])),
    "sequence": (Sequence[Color], ["red"], [Color.RED]),
    "mapping": (Mapping[int, Box], {"1": {"width": 2}}, {1: Box(2)}),
    "timedelta": (datetime.timedelta, "PT1M", datetime.timedelta(minutes=1)),
    "decimal": (decimal.Decimal, "1.10", decimal.Decimal("1.10")),
    "complex": (complex, "1+2j", 1 + 2j),
    "bytes": (bytes, "ab", b"ab"),
    "uuid": (uuid.UUID, str(uuid.UUID(int=1)), uuid.UUID(int=1)),
    "path": (pathlib.Path, "a/b", pathlib.Path("a/b")),
    "address": (ipaddress.IPv4Address, "127.0.0.1", ipaddress.IPv4Address("127.0.0.1")),
    "pattern": (re.Pattern[str], "a+", re.compile("a+")),
    "url": (pydantic.HttpUrl, "https://example.com/", pydantic.HttpUrl("https://example.com/")),
    "secret": (pydantic.SecretStr, "s", pydantic.SecretStr("s")),
    "json": (pydantic.Json[list[int]], "[1]", [1]),
    "json value": (pydantic.JsonValue, {"a": [None]}, {"a": [None]}),
    "validator": (Annotated[str, pydantic.AfterValidator(str.upper)], "a", "A"),
    "unhashable metadata": (Annotated[int, {"unit": "m"}], 1, 1),
    "none": (None, None, None),
}


def call(function, arguments):
    """Return the tool's definition and the result."""
    with Registry(tools=[function], policy=Policy(tier="full")) as registry:
        (described,) = registry.tools()
        return described, registry.call_sync(described.name, arguments)


@pytest.mark.parametrize(("hint", "sent", "expected"), HINTS.values(), ids=HINTS)
def test_an_argument_arrives_as_its_hinted_type(hint, sent, expected):
    received = []

    def take(item: hint) -> str:
        received.append(item)
        return "taken"

    described, result = call(take, {"item": sent})
    assert result.text == "taken"
    assert received == [expected]
    assert type(received[0]) is type(expected)
    assert list(described.input_schema["properties"]) == ["item"]


@pytest.mark.parametrize("name", [name for name in HINTS if name not in ("json", "validator")])
def test_a_returned_value_fits_the_schema_of_its_hint(name):
    hint, _, value = HINTS[name]

    def give() -> hint:
        return value

    _, result = call(give, {})
    assert result.error is None
    assert json.loads(result.text) == result.structured


@pytest.mark.parametrize("hint", [Literal["red"], NewType("Name", str), enum.StrEnum("Shade", ["red"])])
def test_returned_text_fits_a_narrower_hint_than_str(hint):
    def give() -> hint:
        return hint("red") if isinstance(hint, type) else "red"

    assert call(give, {})[1].text == "red"


def test_a_problem_inside_a_dataclass_names_its_field():
    def ship(item: Shelf): ...

    _, result = call(ship, {"item": {"item": {"width": 1, "made": "soon"}, "crates": []}})
    assert list(result.error.details["fields"]) == ["item.item.made"]


def test_fields_give_aliases_defaults_and_constraints():
    def find(
        start: Annotated[int, Field(alias="from")],
        tags: Annotated[list[str], Field(default_factory=list)],
        step: Annotated[int, Field(default=4)],
        end: int = Field(9, alias="to", le=9),
        **more,
    ):
        return [start, tags, step, end, more]

    described, result = call(find, {"from": 1, "end": 99, "other": 2})
    assert list(described.input_schema["properties"]) == ["from", "tags", "step", "to"]
    assert result.structured == [1, [], 4, 9, {"other": 2}]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("default", [math.inf, math.nan, [-math.inf], object()], ids=["inf", "nan", "list", "object"])
def test_a_default_that_json_lacks_reaches_the_function(default):
    def limit(value: Any = default) -> bool:
        return value is default

    described, result = call(limit, {})
    json.dumps(described.input_schema, allow_nan=False)
    assert result.structured is True


def test_typed_varargs_are_an_array():
    def total(label: str, context: Context, scale: int = 1, *boxes: Box, unit: str = "m"):
        """Add up.

        Args:
            *boxes: What to add.
        """
        return f"{label}: {scale * sum(box.width for box in boxes)} {unit}"

    described, result = call(total, {"label": "All", "boxes": [{"width": 1}, {"width": 2}]})
    assert result.text == "All: 3 m"
    assert described.input_schema["properties"]["boxes"]["description"] == "What to add."
    assert call(total, {"label": "None"})[1].text == "None: 0 m"


def test_untyped_varargs_are_not_offered():
    described, _ = call(lambda *args, **kwargs: None, {})
    assert described.input_schema["properties"] == {}


def test_typed_kwargs_are_checked_and_converted():
    def years(**days: datetime.date):
        return {name: day.year for name, day in days.items()}

    assert call(years, {"born": "2026-01-02"})[1].structured == {"born": 2026}
    assert list(call(years, {"born": "soon"})[1].error.details["fields"]) == ["born"]


def test_unpacked_kwargs_are_named_arguments():
    def ship(**crate: Unpack[Crate]):
        return repr(crate)

    described, result = call(ship, {"width": 2})
    assert result.text == "{'width': 2}"
    assert described.input_schema["required"] == ["width"]
    assert "default" not in described.input_schema["properties"]["made"]
    assert "date(2026, 1, 2)" in call(ship, {"width": 2, "made": "2026-01-02"})[1].text
    assert call(ship, {"width": 2, "depth": 1})[1].error.code == "invalid_arguments"


def test_classes_callable_objects_and_generators_are_tools():
    class Doubler:
        async def __call__(self, box: "Box") -> int:
            """Double a width."""
            return 2 * box.width

    @pydantic.validate_call
    def boxes(count: int) -> Iterator[Box]:
        yield from map(Box, range(count))

    described, result = call(Doubler(), {"box": {"width": 2}})
    assert described.description == "Double a width."
    assert result.structured == 4
    assert call(Box, {"width": 2})[1].structured == {"width": 2, "made": "2026-01-02"}
    assert call(Aliased, {"userName": "a"})[1].structured == {"userName": "a"}
    assert call(boxes, {"count": 1})[1].structured == [{"width": 0, "made": "2026-01-02"}]


@pytest.mark.parametrize("hint", ["Missing", "datetime.missing", "the file's name"])
def test_a_hint_that_cannot_be_resolved_names_the_tool(hint):
    def take(item: hint): ...

    with pytest.raises(TypeError, match=r'"take" cannot be described.*input_schema='):
        Registry(tools=[take]).open_sync()


def rows(tenant: str, query: str, **options) -> str:
    """Find rows."""
    return f"{query} for {tenant}"


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Table:
    def rows(self, query: str, tenant: str, **options) -> str:
        """Find rows."""
        return rows(tenant, query)

    our_rows = functools.partialmethod(rows, tenant="ours")
    __call__ = our_rows


def by_keyword():
    return functools.partial(rows, tenant="ours")


def by_position():
    return functools.partial(rows, "ours")


WRAPPED = {
    "keyword": by_keyword(),
    "position": by_position(),
    "update_wrapper": functools.update_wrapper(by_keyword(), rows),
    "update_wrapper and position": functools.update_wrapper(by_position(), rows),
    "decorator outside": logged(functools.update_wrapper(by_keyword(), rows)),
    "decorator inside": functools.partial(logged(rows), tenant="ours"),
    "partials around a decorator": functools.partial(logged(by_keyword()), verbose=True),
    "nested partials": functools.partial(functools.update_wrapper(by_keyword(), rows), verbose=True),
    "tool outside": tool(functools.update_wrapper(by_keyword(), rows), read_only=True),
    "tool inside": functools.update_wrapper(functools.partial(tool(rows), tenant="ours"), rows),
    "cache": functools.cache(functools.update_wrapper(by_keyword(), rows)),
    "method": functools.update_wrapper(functools.partial(Table().rows, tenant="ours"), Table.rows),
    "partialmethod": Table().our_rows,
    "callable object": Table(),
    "closure": functools.wraps(rows)(lambda query: rows("ours", query)),
}


@pytest.mark.parametrize("function", WRAPPED.values(), ids=WRAPPED)
def test_a_bound_value_stays_bound_and_hidden(function):
    described, result = call(function, {"query": "q"})
    assert result.text == "q for ours"
    assert list(described.input_schema["properties"]) == ["query"]
    assert described.description == "Find rows."
    assert "for theirs" not in call(function, {"query": "q", "tenant": "theirs"})[1].text


def test_a_bound_value_stays_bound_under_a_json_schema():
    function = tool(functools.update_wrapper(by_keyword(), rows), input_schema={})
    assert call(function, {"query": "q", "tenant": "theirs"})[1].text == "q for ours"


def test_a_wrapped_tool_keeps_its_roles():
    function = logged(functools.partial(tool(rows, roles="billing"), tenant="ours"))
    with Registry(tools=[function]) as registry:
        assert registry.tools() == ()
        assert len(registry.view(context=Context(roles="billing")).tools()) == 1


@pytest.mark.parametrize("hint", [Final, Final[int], Annotated[Final[int], Field(gt=0)]], ids=str)
def test_a_final_parameter_may_have_a_default(hint):
    def count(limit: hint = 3):
        return limit

    assert call(count, {})[1].structured == 3
    assert call(count, {"limit": 4})[1].structured == 4


@pytest.mark.parametrize(
    ("alias", "sent"),
    [
        (AliasPath("a"), {"a": 7}),
        (AliasPath("a", "b"), {"a": {"b": 7}}),
        (AliasPath("a", 1), {"a": ["x", 7]}),
        (AliasPath("a", -1), {"a": ["x", 7]}),
        (AliasChoices(AliasPath("a", 0, "b"), AliasPath("c", 0)), {"a": [{"b": 7}]}),
    ],
    ids=str,
)
def test_a_field_with_an_alias_path_is_described_where_pydantic_reads_it(alias, sent):
    hint = Annotated[int, Field(validation_alias=alias)]
    model = pydantic.create_model("Holder", number=hint)
    data_class = dataclasses.make_dataclass("Holder", [("number", hint)])
    typed_dict = TypedDict("Holder", {"number": hint})  # noqa: UP013

    def direct(number: hint):
        return number

    def nested(a: model, b: data_class, c: typed_dict):
        return [a.number, b.number, c["number"]]

    described, result = call(direct, sent)
    assert described.input_schema["required"] == ["a"]
    assert result.structured == 7
    assert call(direct, {"a": {}})[1].error.code == "invalid_arguments"
    assert call(nested, dict.fromkeys("abc", sent))[1].structured == [7, 7, 7]


def test_a_number_that_json_lacks_is_left_out_of_any_schema():
    def hinted(limit: Annotated[float, Field(examples=[math.nan])]):
        return limit

    @tool(input_schema={"properties": {"limit": {"type": "number", "default": math.inf}}})
    def own(limit):
        return limit

    assert call(own, {"limit": 2})[0].input_schema["properties"] == {"limit": {"type": "number"}}
    assert call(hinted, {"limit": 2})[1].structured == 2


def test_tag_characters_are_removed_from_a_functions_definition():
    def find(query: Annotated[str, Field(description="Words.\U000e0041")]):
        """Find.\U000e0042"""

    with Registry(tools=[find]) as registry:
        assert registry.get("find").description == "Find."
        assert registry.get("find").input_schema["properties"]["query"]["description"] == "Words."
        assert [each.code for each in registry.diagnostics()] == ["function_invisible_text"]
        registry.remove("find")
        assert not registry.diagnostics()
