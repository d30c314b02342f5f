"""/props, without the paths and settings that are the operator's own."""

from serve_app.api.access.catalog import Catalog
from serve_app.api.body import Json


def props(catalog: Catalog, model: str = "") -> Json:
    catalog.check_allowed(chosen := catalog.choose(model, "generate"))
    settings: Json = {"n_ctx": chosen.context}
    reply = {
        "model_alias": chosen.name,
        "total_slots": chosen.slots,
        "is_sleeping": chosen.state in ("asleep", "idle"),
        "default_generation_settings": settings,
    }
    if not (facts := chosen.facts):
        return reply
    settings["params"] = {"temperature": facts.temperature, "top_p": facts.top_p}
    return (
        reply | facts.template | {"modalities": {"vision": facts.vision}, "build_info": facts.build}
    )
