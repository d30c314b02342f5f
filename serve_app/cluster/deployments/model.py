"""The root deployment of a model application. It normally has no replica.

Serve can give an application's root an HTTP port of its own, which would be a way round the
ingress's keys, so `Replica` is never the root.
"""

from starlette.responses import Response


class Model:
    def __init__(self, replica: object) -> None:
        """The handle is bound only to make `Replica` part of the application."""

    def reconfigure(self, config: object) -> None:
        """Serve requires this of a deployment with a `user_config`, which shows the `args`."""

    async def __call__(self) -> Response:
        return Response(status_code=404)
