"""From a model source to a verified GGUF on this node."""
