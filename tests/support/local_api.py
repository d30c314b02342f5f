"""The API under uvicorn on loopback, over engines in this process and no Ray."""

import asyncio
import os
import signal
import socket
import threading
from contextlib import asynccontextmanager, contextmanager
from functools import cache

import uvicorn

from serve_app.api.app import ROUTES, create_app
from serve_app.api.backend import ModelInfo, Reply
from serve_app.config.ingress import IngressConfig
from serve_app.config.model import ModelConfig
from serve_app.engine.options.plan import Plan
from serve_app.engine.supervisor import Supervisor
from serve_app.errors import EngineLost
from tests.support.api_clients import Clients
from tests.support.waiting import soon


@cache
def _loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def run(coroutine):
    """Run on the servers' loop, from a test's thread."""
    return asyncio.run_coroutine_threadsafe(coroutine, _loop()).result()


class LocalApi(Clients):
    def __init__(self, url, app, backend, records, key, model):
        super().__init__(url, key, model)
        self.app, self.service = app, app.state.service
        self.backend, self.records = backend, records

    def record(self, response):
        wanted = response.headers["x-request-id"]
        (found,) = soon(lambda: [r for r in self.records if r.request_id == wanted])
        return found

    def wait_until_idle(self):
        soon(lambda: not any(self.service.open_requests().values()))
        soon(lambda: self.service.buffered == 0)
        run(asyncio.sleep(0))


@contextmanager
def serving(backend, *, key=None, model=None, routes=ROUTES, **settings):
    records = []
    config = IngressConfig.parse(settings)
    app = create_app(config, backend, host="127.0.0.1", observe=records.append, routes=routes)
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None, access_log=False))
    listener = socket.socket(proto=socket.IPPROTO_TCP)
    listener.bind(("127.0.0.1", 0))

    async def start():
        # Server.serve would add a fifth of a second to every test's end.
        server.config.load()
        server.lifespan = server.config.lifespan_class(server.config)
        await server.startup([listener])

    async def stop():
        for each in server.servers:
            each.close()
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await asyncio.gather(*server.server_state.tasks, return_exceptions=True)

    run(start())
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    api = LocalApi(url, app, backend, records, key, model)
    try:
        yield api
    finally:
        api.http.close()
        run(stop())


class EngineBackend:
    """One supervised engine for each model."""

    def __init__(self, binary):
        self._binary = binary
        self._engines = {}

    def add(self, name, weights, task="generate", context=512, **settings):
        given = settings.get("engine_args", [])
        # So that a request with no seed of its own samples alike in every run.
        settings["engine_args"] = [
            "--seed",
            "1",
            *(given.split() if isinstance(given, str) else given),
        ]
        config = ModelConfig.parse({"source": str(weights), "context": context} | settings)

        async def start():
            supervisor = Supervisor(Plan(self._binary, config, name, weights, task, context, 1))
            self._engines[name] = config, supervisor
            await supervisor.start()

        run(start())

    def close(self):
        for _, supervisor in self._engines.values():
            run(supervisor.stop())

    def snapshot(self, model):
        return self._engines[model][1].snapshot()

    def kill(self, model):
        os.kill(self.snapshot(model).pid, signal.SIGKILL)

    def models(self):
        return [
            ModelInfo(name, config, "ready", replicas=1, facts=supervisor.facts)
            for name, (config, supervisor) in self._engines.items()
        ]

    def peers(self):
        return 1

    async def facts(self, model, timeout_s):
        return self._engines[model][1].facts

    @asynccontextmanager
    async def call(self, model, call, avoid, taken):
        supervisor = self._engines[model][1]
        replica = f"{model}-{supervisor.snapshot().restarts}"
        taken(replica)
        try:
            async with supervisor.call(call) as (head, body):
                yield Reply(head, replica, body)
        except EngineLost as error:
            error.replica = replica
            raise
