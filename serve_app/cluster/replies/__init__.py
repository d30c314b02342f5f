"""Replies go from a replica to an ingress over one direct connection, beside Serve."""
