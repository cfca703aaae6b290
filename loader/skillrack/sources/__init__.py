"""Where tools come from. Each source gives its tools' bindings to a CatalogWriter, and knows nothing of the core."""
