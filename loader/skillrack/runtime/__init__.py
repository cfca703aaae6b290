"""Loops, threads, processes and private files: what the sources and the core run on."""
