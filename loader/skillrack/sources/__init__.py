"""Where tools come from. Each source hands offers to a sink, and knows nothing of the core."""
