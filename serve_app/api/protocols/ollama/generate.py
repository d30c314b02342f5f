"""/api/generate: one turn of a chat, or with `raw` or `suffix`, a text completion."""

from functools import partial

from serve_app.api.body import Json
from serve_app.api.generation import prompt_size
from serve_app.api.generation.base import Generation
from serve_app.api.generation.text import TextGeneration, text_route
from serve_app.api.parsing import chat_options, sampling
from serve_app.api.parsing.conversation import is_prefilled
from serve_app.api.parsing.fields import Fields
from serve_app.api.protocol import Parsed
from serve_app.api.protocols.ollama import context
from serve_app.api.protocols.ollama.options import (
    SHARED,
    note_context,
    parsed_chat,
    read_settings,
    with_images,
)
from serve_app.api.protocols.ollama.renderer import LineRenderer, joined
from serve_app.api.request import prefixes
from serve_app.api.request.stages import AdmittedRequest, EngineRequest
from serve_app.config.ingress import IngressConfig

INPUTS = ("prompt", "suffix", "images")
NO_TEXT = {"response": ""}


def parse(fields: Fields, config: IngressConfig) -> Parsed:
    fields.ignore_all_but(*SHARED, *INPUTS, "system", "template", "context", "raw", "truncate")
    template = "".join(fields.text("template").split())
    if template not in ("", "{{.Prompt}}"):
        raise fields.unsupported("template", "write the whole prompt yourself, and send 'raw'")
    if fields.flag("raw") or fields.text("suffix") or template:
        return _completion(fields)
    history, prompt = context.unpacked(fields), fields.text("prompt")
    system = [{"role": "system", "content": fields.text("system")}] * bool(fields.text("system"))
    if system:
        history = system + [message for message in history if message["role"] != "system"]
    question = {"role": "user", "content": with_images(fields, prompt, config.limits.max_inputs)}
    renderer = partial(_TurnLines, prompt=prompt)
    return parsed_chat(fields, {"messages": [*history, question]}, config, renderer)


def _completion(fields: Fields) -> Parsed:
    if fields.array("images"):
        raise fields.unsupported("images", "they need the chat template, so leave 'raw' out")
    for name in ("system", "context", "think"):
        if fields.get(name):
            fields.ignore(name)
    prompt, suffix = fields.text("prompt"), fields.text("suffix")
    given = fields.derived(read_settings(fields))
    settings, top = sampling.read_sampling(given), chat_options.top_logprobs(given)
    if top is not None:
        settings["n_probs"] = max(1, top)

    async def prepare(request: AdmittedRequest) -> Generation:
        note_context(fields, request)
        path, body = text_route(request, prompt, suffix)
        fitted = sampling.fitted(settings, request) | prompt_size.fitted_text(request, body)
        call = EngineRequest(path, fitted, 1, prefixes.of_text(prompt))
        return TextGeneration(request, call, [""], top, echo=False, chat_scores=True)

    return Parsed(prepare, _TextLines, fields.flag("stream", True))


class _TextLines(LineRenderer):
    def said(self, events: list[Json]) -> Json:
        return {"response": "".join(event["text"] for event in events)}

    def has_output(self, line: Json) -> bool:
        return bool(line["response"] or "thinking" in line)


class _TurnLines(_TextLines):
    def __init__(self, generation: Generation, prompt: str) -> None:
        super().__init__(generation)
        self._prompt = prompt
        self._answer: list[str] = []

    def said(self, events: list[Json]) -> Json:
        self._answer.append(text := joined(events, "content"))
        thinking = joined(events, "reasoning_content")
        return {"response": text} | ({"thinking": thinking} if thinking else {})

    def last(self) -> Json:
        # What no longer fitted was dropped from these, and images are not kept.
        messages = self.generation.call.body["messages"]
        before = messages[: -2 if is_prefilled(messages) else -1]
        earlier = [message for message in before if isinstance(message["content"], str)]
        turn = [("user", self._prompt), ("assistant", "".join(self._answer))]
        return {"context": context.packed(earlier + [{"role": r, "content": c} for r, c in turn])}
