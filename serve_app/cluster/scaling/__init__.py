"""How many replicas each model has, which model is evicted, and how replicas start sooner."""
