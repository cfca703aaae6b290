"""Parsers for file formats that several parts of the package read."""
