"""Results that are too long for a model: stored in full, shown as a preview, and read with `read_result`."""
