"""The cores, memory and GPUs of this machine, and which cores each replica gets."""
