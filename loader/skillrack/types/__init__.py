"""The records and rules that every other layer shares. Nothing here does I/O."""
