"""The catalog, the rules, the checkpoint and views. The core knows no source of tools."""
