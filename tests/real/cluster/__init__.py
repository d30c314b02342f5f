"""A package, so that the shared cluster ends with its last test."""
