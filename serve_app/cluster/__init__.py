"""Thin Ray Serve adapters. All private or alpha Ray API is used here and nowhere else."""
