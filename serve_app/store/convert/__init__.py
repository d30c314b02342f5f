"""Llama and BERT safetensors checkpoints to GGUF. `plan` decides, `writer` converts."""
