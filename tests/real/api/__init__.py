"""A package, so that its engines stop when its last test has run."""
