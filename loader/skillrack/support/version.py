"""The one place where the version is written; the build reads it from here."""

__version__ = "0.3.0"
