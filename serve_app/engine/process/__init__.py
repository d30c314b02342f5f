"""A llama.cpp child process: its life, its log, and HTTP to it."""
