"""The only file here that imports private modules. When they move, port it and leave the rest."""

import logging
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

from ray import serve

from serve_app.api.access.keyfile import KeyFile
from serve_app.api.app import PROTOCOLS
from serve_app.api.status.document import Status
from serve_app.api.status.routes import status_routes
from serve_app.cli.main import app as typer_app
from serve_app.cluster.deployments.ingress import Ingress
from serve_app.cluster.planning import engine_plan
from serve_app.cluster.planning.engine_plan import plan_engine
from serve_app.compat.routes import with_compat
from serve_app.config.ingress import IngressConfig
from serve_app.config.model import ModelConfig
from serve_app.engine.multinode.tensor_cache import TensorCache
from tests.support.local_api import EngineBackend, serving

SETTINGS = {"model": ModelConfig, "ingress": IngressConfig, "key_file": KeyFile}
STATUS = Status
COMMANDS = typer_app


@contextmanager
def _planned(name, args):
    config = ModelConfig.parse(args)
    with ExitStack() as cleanup:
        # A node with more CPUs than the host claims no cores from the tests that run beside these.
        yield plan_engine(name, config, node_cpus=10**6, pins=None, report=print, cleanup=cleanup)


def replica_files(args):
    """The engine and the weights that a replica with these `args` would run."""
    # The stored engines are stand-ins, which list no GPU.
    with (
        mock.patch.object(engine_plan, "granted_gpus", return_value=[]),
        _planned("m", args) as plan,
    ):
        return plan.binary.path, plan.weights


def kept_tensors(args, node):
    """The files that an RPC server on this node would find already sent."""
    # Without a `kv_store`, a model on one node has no content id.
    with _planned("m", args | {"kv_store": {"dir": "unused"}}) as plan:
        cache = TensorCache(f"{plan.content_id}-{node}", 0)
    cache.release()
    return sorted(cache.path.glob("rpc/*"))


class _Replicas(EngineBackend):
    """Plans each engine as a replica does, since saved prompt caches are keyed by the plan."""

    def __init__(self, models, cleanup):
        super().__init__(None)
        self.tenants = []
        plans = [cleanup.enter_context(_planned(name, args)) for name, args in models.items()]
        cleanup.callback(self.close)
        for plan in plans:
            self.start(plan)

    def models(self):
        # The fake engine ignores tools, but they are part of a prompt's digest.
        return [replace(m, facts=replace(m.facts, tools=True)) for m in super().models()]

    async def facts(self, model, timeout_s):
        return replace(await super().facts(model, timeout_s), tools=True)

    def call(self, model, call, avoid, taken):
        self.tenants.append(call.tenant)
        return super().call(model, call, avoid, taken)


@contextmanager
def ingress(models, **settings):
    """All the ingress's routes, over one engine for each of `models`, which are `args` by name."""
    with ExitStack() as cleanup:
        backend = _Replicas(models, cleanup)
        with serving(backend, protocols=with_compat(PROTOCOLS), **settings) as api:
            read = mock.AsyncMock(return_value=Status(models=()))
            api.app.router.routes += status_routes(api.service, read, mock.AsyncMock())
            yield api


def last_tenant(api):
    return api.backend.tenants[-1]


def log_line(api, response):
    """The text that the ingress logs for this request."""
    with mock.patch.object(logging.getLogger("drover.requests"), "info") as info:
        Ingress._observe(mock.Mock(), api.record(response))
    return info.call_args.args[0]


def deployments(application):
    """The deployments in a built application, by name."""
    deployment = application._bound_deployment
    found = {deployment.name: deployment}
    for inner in (*deployment.init_args, *deployment.init_kwargs.values()):
        if isinstance(inner, serve.Application):
            found |= deployments(inner)
    return found


def replica_bounds(deployment):
    scaling = deployment._deployment_config.autoscaling_config
    return scaling.min_replicas, scaling.max_replicas
