"""The relay that one would write first on Ray Serve, with all of its defaults."""

import aiohttp
from ray import serve
from starlette.responses import StreamingResponse


@serve.deployment(max_ongoing_requests=1000, ray_actor_options={"num_cpus": 0})
class Forwarder:
    def __init__(self, url):
        self._url = url
        self._http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def __call__(self, body):
        async with self._http.post(f"{self._url}/v1/chat/completions", data=body) as response:
            async for chunk in response.content.iter_any():
                yield chunk


@serve.deployment(max_ongoing_requests=1000, ray_actor_options={"num_cpus": 0})
class Front:
    def __init__(self, instant, paced):
        self._handles = {
            "instant": instant.options(stream=True),
            "paced": paced.options(stream=True),
        }

    async def __call__(self, request):
        handle = self._handles[(await request.json())["model"]]
        return StreamingResponse(
            handle.remote(await request.body()), media_type="text/event-stream"
        )


def build(args):
    return Front.bind(Forwarder.bind(args["instant"]), Forwarder.bind(args["paced"]))
