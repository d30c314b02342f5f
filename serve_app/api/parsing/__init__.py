"""Readers for the request fields that several protocols share."""
