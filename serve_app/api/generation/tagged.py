"""Finds the templates that give each argument of a call its own tag, as coding models' do.

An engine lets a string in such a tag be any text, whatever rules its schema has.
"""

from serve_app.api.body import Json
from serve_app.api.generation import call_text
from serve_app.api.request.stages import AdmittedRequest, EngineRequest
from serve_app.errors import BadRequest

_BY_REVISION: dict[str, bool] = {}


async def is_tagged(request: AdmittedRequest, tools: list[Json]) -> bool:
    async def render(messages: list[Json]) -> str:
        wanted = EngineRequest("/apply-template", {"tools": tools, "messages": messages}, 0)
        return str((await request.fetch(wanted))["prompt"])

    revision = request.facts.revision
    if not revision or revision not in _BY_REVISION:
        try:
            _BY_REVISION[revision] = await call_text.has_tags(tools[0]["function"]["name"], render)
        except BadRequest:
            return True  # Holding a call back is safe with any template.
    return _BY_REVISION[revision]
