"""One request from its key to its engine: its stages, its retries and its record."""
