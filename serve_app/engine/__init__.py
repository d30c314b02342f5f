"""One llama-server: find it, start it, talk to it, keep it alive."""
