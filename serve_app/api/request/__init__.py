"""Request bodies, checked and rewritten for the engine."""
