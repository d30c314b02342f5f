"""Which model a name means, and how models are listed."""

from collections.abc import Sequence

from serve_app.api.access.keys import Key
from serve_app.api.backend import ModelInfo
from serve_app.api.http.body import Json
from serve_app.config.ingress import IngressConfig
from serve_app.config.model import Task
from serve_app.errors import BadRequest, Forbidden, NotFound

_ROUTE_FOR = {
    "generate": "/v1/chat/completions or /v1/completions",
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank",
}


def allowed(model: ModelInfo, key: Key) -> bool:
    return key.models is None or not key.models.isdisjoint((model.name, *model.config.aliases))


def task_of(model: ModelInfo) -> Task | None:
    return model.facts.task if model.facts else model.config.task


def choose(
    models: Sequence[ModelInfo],
    name: str,
    key: Key,
    config: IngressConfig,
    task: Task | None = None,
) -> ModelInfo:
    """The model for a request that names `name`, which may be empty."""
    model = _named(models, name) if name else None
    if not model and (not name or config.any_model_name):
        if config.default_model:
            name = config.default_model
            model = _named(models, name)
        else:
            model = _only(models, key, task)
    if model:
        return model
    known = ", ".join(sorted(m.name for m in models if allowed(m, key))) or "none yet"
    if not name:
        raise BadRequest(f"'model' is required. The models are: {known}.", param="model")
    raise NotFound(
        f"The model '{name[:200]}' does not exist. The models are: {known}.",
        code="model_not_found",
        param="model",
    )


def check_allowed(model: ModelInfo, key: Key) -> None:
    if not allowed(model, key):
        raise Forbidden(f"This API key may not use the model '{model.name}'.", param="model")


def check_task(name: str, actual: Task | None, wanted: Task | None) -> None:
    if actual and wanted and actual != wanted:
        raise BadRequest(
            f"This route needs a model whose task is '{wanted}', but that of '{name}' is "
            f"'{actual}'. Use {_ROUTE_FOR[actual]} with it.",
            code="wrong_task",
            param="model",
        )


def describe(model: ModelInfo, name: str = "") -> Json:
    facts = model.facts
    return {
        "id": name or model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "drover",
        "aliases": list(model.config.aliases),
        "state": model.state,
        "replicas": model.replicas,
        "slots": model.config.slots,
        "task": task_of(model),
        "context_length": facts.context if facts else model.config.context,
        "capabilities": (
            {"tools": facts.tools, "vision": facts.vision, "infill": facts.infill}
            if facts
            else None
        ),
    }


def _named(models: Sequence[ModelInfo], name: str) -> ModelInfo | None:
    for model in models:
        if model.name == name:
            return model
    return next((model for model in models if name in model.config.aliases), None)


def _only(models: Sequence[ModelInfo], key: Key, task: Task | None) -> ModelInfo | None:
    fitting = [m for m in models if allowed(m, key) and (not task or task_of(m) in (task, None))]
    return fitting[0] if len(fitting) == 1 else None
