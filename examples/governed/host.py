"""Three agents share one server: one observes, one signs off, one deploys. None can see or set `force`."""

from pathlib import Path

from pydantic import BaseModel

from skillrack import Registry


class Receipt(BaseModel):
    release: str
    number: int
    forced: bool


class Refusal(BaseModel):
    reason: str
    release: str


with Registry(config=Path(__file__).with_name("mcp_config.json")) as registry:
    views = {profile: registry.view(profile=profile) for profile in ("observe", "govern", "execute")}
    for profile, view in views.items():
        print(profile, {tool.name: list(tool.input_schema["properties"]) for tool in view.tools()})

    refused = views["execute"].call_sync("releases__deploy", {"release": "1.4", "force": True})
    print(repr(Refusal(**refused.error.details)))

    views["govern"].call_sync("releases__sign_off", {"release": "1.4"}).raise_for_error()
    print(repr(views["execute"].call_sync("releases__deploy", {"release": "1.4"}).parse(Receipt)))
