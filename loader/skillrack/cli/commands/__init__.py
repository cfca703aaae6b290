"""One module for each subcommand, named after it. A run imports only the one that it needs.

A module's `command` function, sync or async, takes typer's parameters. One of type `Setup` stands for the common
options. The docstring is the help, and its last paragraph, which starts with "Examples:", is shown as written.
To end with a message and an exit status, raise `CommandError`.
"""
