"""Serving a route over ASGI: reading the body, and writing a reply or a stream."""
