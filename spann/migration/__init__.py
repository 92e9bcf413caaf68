"""Read an index in format 1, and rebuild it in the current format."""
