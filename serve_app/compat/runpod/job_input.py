"""The API call that a RunPod job's `input` stands for."""

from typing import Any, NamedTuple

from serve_app.errors import BadRequest

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MODELS = "/v1/models"
ROUTES = (CHAT, COMPLETIONS, "/v1/embeddings", "/v1/rerank", "/v1/responses", "/v1/messages")
"""The routes that take a body. A job reaches these and MODELS, and no other path."""


class JobCall(NamedTuple):
    method: str
    route: str
    body: dict[str, Any]
    """Empty for a GET. `stream` is left as given."""


def parse_job(job: object) -> JobCall:
    """Raises BadRequest. Nulls count as absent, and other fields are kept for the engine."""
    if not isinstance(job, dict):
        raise BadRequest("A job's 'input' must be a JSON object.", param="input")
    given = {key: value for key, value in job.items() if value is not None}
    if "openai_route" in given:
        return call_to(
            given["openai_route"], given.get("openai_input"), ("openai_route", "openai_input")
        )
    prompt = given.get("prompt")
    if "messages" not in given and prompt and _is_conversation(prompt):
        given["messages"] = prompt
    if "messages" in given:
        given.pop("prompt", None)
        return JobCall("POST", CHAT, given)
    if prompt is not None:
        return JobCall("POST", COMPLETIONS, given)
    raise BadRequest("A job's 'input' needs 'prompt', 'messages' or 'openai_route'.", param="input")


def call_to(route: object, body: object, names: tuple[str, str]) -> JobCall:
    """A call to a route that was named. `names` are the two fields' own, for messages."""
    path = f"/v1/{route.strip().strip('/').removeprefix('v1/')}" if isinstance(route, str) else ""
    if path == MODELS:
        return JobCall("GET", MODELS, {})
    if path not in ROUTES:
        shown = "not a string" if isinstance(route, list | dict) else f"{route!r:.100}"
        raise BadRequest(
            f"'{names[0]}' is {shown}, but must be one of {', '.join(ROUTES)} and {MODELS}.",
            param=names[0],
        )
    if not isinstance(body, dict):
        raise BadRequest(f"'{names[1]}' must be a JSON object: the request.", param=names[1])
    return JobCall("POST", path, dict(body))


def _is_conversation(prompt: object) -> bool:
    return isinstance(prompt, list) and all(isinstance(m, dict) and "role" in m for m in prompt)
