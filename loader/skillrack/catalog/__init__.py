"""The tools of a registry, by name."""
