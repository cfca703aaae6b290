"""The ways to reach a server. Each implements `connection.Transport`."""
