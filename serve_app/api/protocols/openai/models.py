"""/v1/models."""

from serve_app.api.access.catalog import Catalog
from serve_app.api.backend import ModelInfo
from serve_app.api.body import Json


def listing(catalog: Catalog) -> Json:
    return {"object": "list", "data": [_describe(model, model.name) for model in catalog.visible()]}


def retrieve(catalog: Catalog, name: str) -> Json:
    if not name:
        return listing(catalog)
    catalog.check_allowed(model := catalog.choose(name))
    return _describe(model, name)


def _describe(model: ModelInfo, name: str) -> Json:
    facts = model.facts
    return {
        "id": name,
        "object": "model",
        "created": model.created,
        "owned_by": "drover",
        "aliases": list(model.config.aliases),
        "state": model.state,
        "replicas": model.replicas,
        "slots": model.slots,
        "task": model.task,
        "context_length": model.context,
        "capabilities": (
            {"tools": facts.tools, "vision": facts.vision, "infill": facts.infill}
            if facts
            else None
        ),
    }
