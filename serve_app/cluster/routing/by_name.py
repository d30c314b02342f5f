"""The router, for a model's deployment to name.

Serve sends an ingress the code of the module that is named, and only the names of its imports.
So through this one, an ingress routes with its own release's class, whichever built the model.
"""

from serve_app.cluster.routing.router import CacheRouter

__all__ = ["CacheRouter"]
