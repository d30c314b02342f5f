"""Who may call, which models they may use, how much they may use, and how much they have used."""
