"""Servers at a URL, over Streamable HTTP or the older HTTP+SSE transport.

Importing aiohttp takes a tenth of a second, so import these modules in a thread.
Only `oauth`, `oauth_client` and `login_store` import the MCP SDK.
"""
