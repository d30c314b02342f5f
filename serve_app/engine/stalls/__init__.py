"""Finds the call that holds up an engine's one loop, so that it fails alone."""
