"""Sends a file of requests and records their results, for `drover batch` and for /v1/batches."""
