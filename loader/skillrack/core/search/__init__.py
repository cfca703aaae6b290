"""Finding tools by what they do: `words` turns text into terms, `scores` adds them up, `index` follows the catalog."""

from skillrack.core.search.index import Index

__all__ = ["Index"]
