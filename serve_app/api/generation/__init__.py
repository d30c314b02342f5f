"""The generation core, which every protocol shares: engine events in, checked events out."""
