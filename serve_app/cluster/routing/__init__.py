"""A call's way from the ingress to a replica, and its reply's way back."""
