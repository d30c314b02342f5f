"""Models that Ollama has downloaded. Its folder is only ever read."""
