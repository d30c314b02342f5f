"""From a source to what this node would run: its files, its size and its settings."""
