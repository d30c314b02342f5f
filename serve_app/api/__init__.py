"""The HTTP API, over an injected back end."""
