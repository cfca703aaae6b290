"""Servers that are reached through the SDK. Importing any module here imports all of it, so do that in a thread."""
