"""Prompt caches that are saved to a model's `kv_store`, and restored from it."""
