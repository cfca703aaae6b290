"""MCP servers: started, spoken to, and kept alive."""
