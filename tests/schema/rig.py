"""Tools with a given schema, which answer with the arguments that they got."""

from skillrack import Registry, tool

TEXT = {"type": "string"}
INTEGER = {"type": "integer"}
BOOLEAN = {"type": "boolean"}


def fields(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def echo(schema, name="echo", read_only=True):
    return tool(lambda **got: got, name=name, description="Echo.", input_schema=schema, read_only=read_only)


async def call(schema, arguments, policy=None, read_only=True):
    async with Registry(tools=[echo(schema, read_only=read_only)], policy=policy, approve=lambda _: True) as registry:
        return await registry.call("echo", arguments)
