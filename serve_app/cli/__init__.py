"""The `drover` command: parse, call, print."""
