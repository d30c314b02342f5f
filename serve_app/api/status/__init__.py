"""The status document and the status page."""
