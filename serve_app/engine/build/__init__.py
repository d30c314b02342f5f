"""One build of llama.cpp: how to run it, and what it supports."""
