"""A model never reads infinity or NaN as null, wherever the result comes from."""

import json
import math
from dataclasses import dataclass
from typing import Annotated, Any

import pydantic
import pytest

from hosts.drivers import FRAMEWORKS
from hosts.replies import id_in, returning, texts
from skillrack import Registry, Result, tool

NUMBERS = [math.inf, -math.inf, math.nan, None]
NAMED = ["Infinity", "-Infinity", "NaN", None]


class Typed(pydantic.BaseModel):
    values: list[float | None]


class Untyped(pydantic.BaseModel):
    values: Any


@dataclass
class Record:
    values: list[Any]


def hinted(hint, value):
    def give() -> hint:
        return value

    return tool(give, read_only=True)


@pytest.mark.parametrize("has_hint", [True, False])
@pytest.mark.parametrize("kind", [dict, Typed, Untyped, Record])
async def test_a_functions_result_names_them(kind, has_hint):
    async with Registry(tools=[hinted(kind if has_hint else Any, kind(values=NUMBERS))]) as registry:
        result = (await registry.call("give")).raise_for_error()
    assert result.structured == {"values": NAMED}
    assert json.loads(result.text) == {"values": NAMED}


async def test_infinity_fits_a_float_but_not_a_bound():
    async with Registry(tools=[hinted(float, math.inf)]) as registry:
        assert (await registry.call("give")).parse(float) == math.inf
    async with Registry(tools=[hinted(Annotated[float, pydantic.Field(le=1)], math.inf)]) as registry:
        result = await registry.call("give")
    assert result.error.code == "invalid_output"
    assert result.text.endswith('"Infinity"')


async def test_the_names_fit_a_number_as_they_do_in_a_servers_result():
    schema = {"type": "array", "items": {"type": ["number", "null"]}}
    tools = [
        tool(lambda: NAMED, name="named", output_schema=schema, read_only=True),
        tool(lambda: [*NAMED, "many"], name="other", output_schema=schema, read_only=True),
    ]
    async with Registry(tools=tools) as registry:
        assert (await registry.call("named")).raise_for_error().structured == NAMED
        assert list((await registry.call("other")).error.details["fields"]) == ["4"]


def test_data_with_null_does_not_follow_text_that_has_the_number():
    assert Result('{"high": Infinity}', {"high": None}).text == '{"high": Infinity}'


async def test_a_stored_result_names_them(provider):
    async with Registry(tools=[returning(NUMBERS * 2000)]) as registry:
        [preview] = await texts(provider, registry, ("give", {}))
        [page] = await texts(provider, registry, ("read_result", {"id": id_in(preview)}))
    assert page.startswith(json.dumps(NAMED)[:-1])


@pytest.mark.parametrize("framework", FRAMEWORKS)
async def test_a_framework_passes_the_name_on(framework, endpoint):
    async with Registry(tools=[hinted(float, -math.inf)]) as registry:
        host = framework(registry, endpoint)
        host.script += [[("give", {})], "Done."]
        await host.start()
    assert "-Infinity" in host.read[0]
    assert "Error" not in host.read[0]
