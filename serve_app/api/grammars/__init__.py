"""GBNF grammars: what one costs an engine to match, and a cheaper form of it."""
