"""How much memory a replica takes, by the engine's own figures, and what fits."""
