"""The Python tools that the benchmarks call."""

from skillrack import tool


@tool(read_only=True)
async def echo(text: str) -> str:
    """Give the text back."""
    return text


@tool(read_only=True)
def echo_sync(text: str) -> str:
    """Give the text back, from a thread."""
    return text


@tool(destructive=False)
async def send(to: str, text: str) -> str:
    """Pretend to send a message."""
    return "Sent."
