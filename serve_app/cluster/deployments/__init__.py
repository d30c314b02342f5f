"""The three Serve deployments: `Ingress`, `Replica` and `Model`."""
