"""Llama and BERT safetensors checkpoints to GGUF. `preflight` checks, and `writer` converts."""
