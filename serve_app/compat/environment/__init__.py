"""The environment variables of single-container llama-server workers, turned into a config."""
