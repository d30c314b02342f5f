"""/api/tags, /api/ps and /api/show. None of them wakes a model."""

import hashlib
from datetime import UTC, datetime

from serve_app.api.access.catalog import Catalog
from serve_app.api.backend import ModelInfo
from serve_app.api.body import Json
from serve_app.api.protocols.ollama.editing import HUB
from serve_app.api.protocols.ollama.renderer import timestamp
from serve_app.api.request.stages import ApiRequest

# Ollama's command line shows a time this far away as "Forever".
_NEVER = "2300-01-01T00:00:00Z"


def tags(catalog: Catalog) -> Json:
    return {"models": [_entry(m) | {"modified_at": _modified(m)} for m in _listed(catalog)]}


def running(catalog: Catalog) -> Json:
    return {
        "models": [
            _entry(model)
            | {"expires_at": _NEVER, "context_length": model.context or 0}
            | {"size_vram": _size(model) if model.config.gpus else 0}
            for model in _listed(catalog)
            if model.state == "ready"
        ]
    }


async def show(request: ApiRequest, body: Json) -> Json:
    model = request.resolve({"model": body.get("model") or body.get("name")}, None).model
    facts = model.facts
    family = (facts and facts.architecture) or "unknown"
    known = {
        "general.architecture": family,
        "general.basename": model.name,
        "general.parameter_count": facts and facts.parameters,
        # Clients size their prompts by this, so it is what a request gets, not the trained length.
        f"{family}.context_length": model.context,
        f"{family}.embedding_length": facts and facts.dimensions,
    }
    return {
        "modelfile": "",
        "parameters": f"num_ctx {model.context}" if model.context else "",
        "template": facts.template.get("chat_template", "") if facts else "",
        "details": _details(model),
        "model_info": {name: value for name, value in known.items() if value},
        "capabilities": _capabilities(model),
        "modified_at": _modified(model),
    }


def _listed(catalog: Catalog) -> list[ModelInfo]:
    """Ollama has no rerankers, and its clients would offer one for chat."""
    return [model for model in catalog.visible() if model.task != "rerank"]


def _entry(model: ModelInfo) -> Json:
    # A model that came from Ollama, or was pulled, goes by the name that its user gave.
    source = model.config.source
    bare = source.removeprefix("ollama://").removeprefix(HUB)
    given = () if bare == source else (bare, HUB + bare)
    name = next((alias for alias in model.config.aliases if alias in given), model.name)
    name += "" if ":" in name else ":latest"
    # A digest of the source could confirm a guess at a path or a password.
    digest = hashlib.sha256(f"{model.name} {_size(model)}".encode()).hexdigest()
    sized = {"size": _size(model), "digest": digest, "details": _details(model)}
    return {"name": name, "model": name} | sized


def _size(model: ModelInfo) -> int:
    return model.facts.size if model.facts else 0


def _modified(model: ModelInfo) -> str:
    return timestamp(datetime.fromtimestamp(model.created, UTC))


def _details(model: ModelInfo) -> Json:
    facts = model.facts
    family, count = (facts.architecture, facts.parameters) if facts else ("", 0)
    size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M" if count else ""
    return {
        "parent_model": "",
        "format": "gguf",
        "family": family,
        "families": [family] if family else [],
        "parameter_size": size,
        "quantization_level": facts.quantisation if facts else "",
    }


def _capabilities(model: ModelInfo) -> list[str]:
    if model.task in ("embed", "rerank"):
        return ["embedding"] if model.task == "embed" else []
    if not (facts := model.facts):
        # Agents hide a model that has no tools, and it would then never be started.
        return ["completion", "tools"]
    thinks = "think" in facts.template.get("chat_template", "")
    able = {
        "tools": facts.tools,
        "vision": facts.vision,
        "insert": facts.infill,
        "thinking": thinks,
    }
    return ["completion", *(name for name, has in able.items() if has)]
