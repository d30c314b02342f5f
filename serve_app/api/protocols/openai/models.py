"""/v1/models. Anthropic's clients ask the same path, and are told by their header."""

from datetime import UTC, datetime

from serve_app.api.access.catalog import Catalog
from serve_app.api.backend import ModelInfo
from serve_app.api.body import Json

# As OpenRouter, vLLM, Groq, LM Studio and Anthropic call it.
_CONTEXT_NAMES = (
    *("context_length", "max_model_len", "context_window"),
    *("max_context_length", "max_input_tokens"),
)


def listing(catalog: Catalog, anthropic_version: str = "") -> Json:
    data = [_describe(model, model.name, anthropic_version) for model in catalog.visible()]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    page = {"has_more": False, "first_id": first, "last_id": last} if anthropic_version else {}
    return {"object": "list", "data": data} | page


def retrieve(catalog: Catalog, name: str, anthropic_version: str = "") -> Json:
    if not name:
        return listing(catalog, anthropic_version)
    catalog.check_allowed(model := catalog.choose(name))
    return _describe(model, name, anthropic_version)


def _describe(model: ModelInfo, name: str, anthropic_version: str) -> Json:
    facts = model.facts
    able = {"tools": facts.tools, "vision": facts.vision, "infill": facts.infill} if facts else None
    entry = {
        "id": name,
        "object": "model",
        "created": model.created,
        "owned_by": "drover",
        "aliases": list(model.config.aliases),
        "state": model.state,
        "replicas": model.replicas,
        "slots": model.slots,
        "task": model.task,
        **dict.fromkeys(_CONTEXT_NAMES, model.context),
        # As llama-server has it. Its clients take this for the context that they can use.
        "meta": {"n_ctx": model.context, "n_ctx_train": model.context},
        "capabilities": able,
    }
    if not anthropic_version:
        return entry
    return entry | {
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(model.created, UTC).isoformat(),
        "lifecycle": "active",
        "max_tokens": model.context,
        "capabilities": able and able | _anthropic_capabilities(able["vision"]),
    }


def _anthropic_capabilities(vision: bool) -> Json:
    yes, no = {"supported": True}, {"supported": False}
    lacking = ("async_tools", "batch", "citations", "code_execution", "context_management")
    return dict.fromkeys((*lacking, "pdf_input"), no) | {
        "image_input": yes if vision else no,
        "structured_outputs": yes,
        "server_tools": no | {"code_execution": no, "web_search": no},
        # These settings are accepted, and the chat template decides what they do.
        "effort": yes | dict.fromkeys(("low", "medium", "high", "xhigh", "max"), yes),
        "thinking": yes
        | {"types": dict.fromkeys(("adaptive", "between_tools", "disabled", "enabled"), yes)},
    }
