"""Shares one engine between its calls."""
