"""Engine replies, repaired, counted, and carried on when their engine is lost."""
