"""The functions that `app.COMMANDS` names. A run imports only the module that it needs.

A function, sync or async, takes parameters that are annotated with `option` or `argument` from `cli.help`.
One whose type is a dataclass, such as `Setup`, stands for a group of options; see also `options.without`.
The docstring is the help.
To end with a message, raise `UserError` (status 1) or `ConfigError` (status 2); to end without one, `typer.Exit`.
"""
