"""What is decided before an engine starts: its files, flags, GPUs and template."""
