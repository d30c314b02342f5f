"""Batch jobs and Python clients for a running deployment."""
