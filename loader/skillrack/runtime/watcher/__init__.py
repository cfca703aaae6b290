"""The one file watcher, for skills and config. Events are hints; the disk is the truth."""
