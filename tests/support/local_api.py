"""The API under uvicorn on loopback, over engines in this process and no Ray."""

import asyncio
import json
import os
import signal
import socket
import threading
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from functools import cache
from tempfile import TemporaryDirectory

import uvicorn

from serve_app.api.app import PROTOCOLS, create_app, working
from serve_app.api.backend import ModelInfo, Reply
from serve_app.batch.stored import with_batches
from serve_app.config.ingress import IngressConfig
from serve_app.config.model import ModelConfig
from serve_app.engine.calls import Facts, Head, accepted_calls
from serve_app.engine.options.plan import Plan
from serve_app.engine.process.client import Client, Exchange
from serve_app.engine.supervisor import Supervisor
from serve_app.errors import EngineLost, ModelChanged
from tests.support.api_clients import Clients
from tests.support.fake_server import Connection, Routes
from tests.support.waiting import soon

PROMPT_TOKENS, CACHED_TOKENS = 11, 4
TOKENS = [" ", "ha", " ha", " ha", "\n\n", "", "", "😀", ' "x\\', "", " the end", " "]
SCRIPT = "".join(TOKENS)


@cache
def _loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def run(coroutine):
    """Run on the servers' loop, from a test's thread."""
    return asyncio.run_coroutine_threadsafe(coroutine, _loop()).result()


class LocalApi(Clients):
    def __init__(self, port, app, backend, records, key, model):
        super().__init__(f"http://127.0.0.1:{port}", key, model)
        self.app, self.service = app, app.state.service
        self.backend, self.records, self.arrived, self.ended = backend, records, 0, 0

    async def counted(self, scope, receive, send):
        self.arrived += 1
        try:
            await self.app(scope, receive, send)
        finally:
            self.ended += 1

    def open_requests(self):
        run(asyncio.sleep(0))  # The loop may be between sending a reply and ending its request.
        return self.arrived - self.ended

    def record(self, response):
        wanted = response.headers["x-request-id"]
        (found,) = soon(lambda: [r for r in self.records if r.request_id == wanted])
        return found

    def wait_until_idle(self):
        soon(lambda: self.open_requests() == self.service.buffered == 0)


@contextmanager
def serving(backend, *, key=None, model=None, protocols=PROTOCOLS, editor=None, **settings):
    records, config, workers = [], IngressConfig.parse(settings), AsyncExitStack()
    app = create_app(
        config,
        backend,
        host="127.0.0.1",
        observe=records.append,
        protocols=with_batches(protocols),
        editor=editor,
    )
    listener = socket.socket(proto=socket.IPPROTO_TCP)
    listener.bind(("127.0.0.1", 0))
    api = LocalApi(listener.getsockname()[1], app, backend, records, key, model)
    quiet = {"lifespan": "off", "log_config": None, "access_log": False}
    server = uvicorn.Server(uvicorn.Config(api.counted, interface="asgi3", **quiet))

    async def start():
        # Server.serve would add a fifth of a second to every test's end.
        server.config.load()
        server.lifespan = server.config.lifespan_class(server.config)
        await workers.enter_async_context(working(app))
        await server.startup([listener])

    async def stop():
        for each in server.servers:
            each.close()
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await asyncio.gather(*server.server_state.tasks, return_exceptions=True)
        await workers.aclose()

    run(start())
    try:
        yield api
    finally:
        api.http.close()
        run(stop())


def model(name="m", *, state="ready", replicas=1, facts=None, task="generate", **settings):
    config = ModelConfig.parse({"source": "/secret/m.gguf"} | settings)
    known = Facts(task, 4096, config.slots, 1000, "b1", **(facts or {}))
    return ModelInfo(name, config, state, replicas=replicas, facts=known)


class FakeBackend:
    """Each call reaches the fake engine in this process, as if on a replica of its own."""

    def __init__(self, *models):
        self.listed, self.ingresses = list(models or [model()]), 1
        self.calls, self.avoided, self.woken, self.exchanges = [], [], [], []
        self.errors = []  # What each next call raises. None lets one through.
        self.running, self.takes_at_once, self.queued_s = 0, False, 0.0
        self.revision = "first"
        self.revisions = []  # That of each next call's engine. The last one stays.
        self._routes = Routes({"alias": "/secret/m.gguf"})
        self.script = self._routes.script
        self.script.tokens = [("content", token) for token in TOKENS]
        self.script.prompt_tokens, self.script.cached_tokens = PROMPT_TOKENS, CACHED_TOKENS

    def bodies(self):
        return [json.loads(call.body) for call in self.calls]

    def models(self):
        return self.listed

    def peers(self):
        return self.ingresses

    def calls_elsewhere(self, model):
        return 0

    async def facts(self, name, timeout_s):
        self.woken.append((name, timeout_s))
        if self.errors and self.errors[0]:
            raise self.errors.pop(0)
        return model().facts

    @asynccontextmanager
    async def call(self, name, call, avoid, taken):
        replica, listen = f"r{len(self.calls)}", asyncio.get_running_loop().create_unix_server
        self.calls.append(call)
        self.avoided.append(avoid)
        revision = self.revision = self.revisions.pop(0) if self.revisions else self.revision
        if call.revision not in ("", revision):
            raise ModelChanged("An update changed the weights.")
        if self.takes_at_once:
            taken(replica)
        if self.errors and (error := self.errors.pop(0)):
            raise error
        self.running += 1
        try:
            with TemporaryDirectory() as folder, closing(Exchange()) as exchange:
                self.exchanges.append(exchange)
                with closing(await listen(lambda: Connection(self._routes), f"{folder}/s")):
                    await Client(f"{folder}/s").send(exchange, call.path, call.body)
                    head = Head(await exchange.head(), self.queued_s, revision)
                yield Reply(head, replica, exchange)
        finally:
            self.running -= 1


class EngineBackend:
    """One supervised engine for each model. As under Serve, it accepts only so many calls."""

    def __init__(self, binary):
        self._binary = binary
        self._engines, self._places = {}, {}
        self.calls = []

    def add(self, name, weights, task="generate", context=512, **settings):
        given = settings.get("engine_args", [])
        given = given.split() if isinstance(given, str) else given
        # So that a request with no seed of its own samples alike in every run.
        settings["engine_args"] = ["--seed", "1", *given]
        config = ModelConfig.parse({"source": str(weights), "context": context} | settings)
        self.start(Plan(self._binary, config, name, weights, task, context, 1))

    def start(self, plan):
        async def start():
            supervisor = Supervisor(plan)
            self._engines[plan.name] = plan.config, supervisor
            self._places[plan.name] = asyncio.Semaphore(accepted_calls(plan.config.slots))
            await supervisor.start()

        run(start())

    def update(self, name, successor):
        """The successor's engine takes the model's calls, and the old one is killed."""
        self._engines[name], self._engines[successor] = (
            self._engines[successor],
            self._engines[name],
        )
        self.kill(successor)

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

    def calls_elsewhere(self, model):
        return 0

    async def facts(self, model, timeout_s):
        return self._engines[model][1].facts

    @asynccontextmanager
    async def call(self, model, call, avoid, taken):
        supervisor = self._engines[model][1]
        replica = f"{model}-{supervisor.snapshot().restarts}"
        self.calls.append(call)
        try:
            async with self._places[model]:
                taken(replica)
                async with supervisor.call(call) as (head, body):
                    yield Reply(head, replica, body)
        except EngineLost as error:
            error.replica = replica
            raise
