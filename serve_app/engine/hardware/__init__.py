"""The cores and memory of this machine, and which cores each replica gets."""
