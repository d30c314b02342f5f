"""An endpoint for batch tests. It echoes prompts, and can be held up or made to fail."""

import asyncio
import json
import socket
import threading

from aiohttp import web


def failure(status, code="failed", param=None, **headers):
    error = {"message": f"it said {code}", "type": "error", "code": code, "param": param}
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return web.json_response({"error": error}, status=status, headers=headers)


class BatchEndpoint:
    def __init__(self):
        self.slots, self.replicas = 2, 1
        self.fault = lambda body: None
        """Returns a response to give instead, or "drop" to cut the connection."""
        self.allowance = float("inf")
        """Requests are held once this many have been answered."""
        self.seen, self.answered, self.headers = [], [], None
        self.open = self.peak = 0
        self.port = 0
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.start()

    def start(self):
        listener = socket.create_server(("127.0.0.1", self.port), backlog=1024)
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

        async def start():
            server = web.Server(self._handle, handler_cancellation=True, access_log=None)
            self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
            await self._runner.setup()
            await web.SockSite(self._runner, listener).start()

        asyncio.run_coroutine_threadsafe(start(), self._loop).result()

    def stop(self):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()

    def close(self):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def prompts(self):
        return [body.get("prompt") for body in self.seen]

    async def _handle(self, request):
        if request.path == "/v1/models":
            model = {"id": "m", "aliases": [], "slots": self.slots, "replicas": self.replicas}
            return web.json_response({"object": "list", "data": [model]})
        body = json.loads(await request.content.read())
        self.seen.append(body)
        self.headers = request.headers
        if (fault := self.fault(body)) == "drop":
            request.transport.abort()
            return web.Response()
        if fault is not None:
            return fault
        self.open += 1
        self.peak = max(self.peak, self.open)
        try:
            while len(self.answered) >= self.allowance:
                await asyncio.sleep(0.002)
        finally:
            self.open -= 1
        self.answered.append(body)
        return web.json_response(_reply(request.path, body), headers={"x-request-id": "req-1"})


def _reply(path, body):
    usage = {"prompt_tokens": 3, "completion_tokens": 5}
    if path == "/v1/embeddings":
        data = [{"index": n, "embedding": [len(t), 0.5]} for n, t in enumerate(body["input"])]
        return {"data": data[::-1], "usage": {"prompt_tokens": 3}}
    if "messages" in body:
        said = "|".join(message["content"] for message in body["messages"])
        return {"choices": [{"message": {"content": said}}], "usage": usage}
    return {"choices": [{"text": body["prompt"]}], "usage": usage}
