"""Where tools come from. Each source hands offers to a writer, and knows nothing of the core."""
