"""Who may call, which models they may use, and how many requests they may have open."""
