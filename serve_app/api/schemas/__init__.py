"""JSON schemas, rewritten so that every engine build can enforce them."""
