"""Working with JSON Schemas. Nothing here does I/O."""
