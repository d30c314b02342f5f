"""A text completion, in OpenAI's form and in llama.cpp's own."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from serve_app.api.body import Json
from serve_app.api.generation import logprobs
from serve_app.api.generation.base import Generation, by_index
from serve_app.api.request.stages import AdmittedRequest, EngineRequest
from serve_app.errors import BadRequest


class _PromptGeneration(Generation):
    """A generation that is continued by adding its text to the prompt."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._text: list[str] = []

    def text(self) -> str:
        return "".join(self._text)

    def continued(self) -> Json:
        # For /infill, the engine puts `prompt` at the end of the prefix.
        prompt, text = self.call.body.get("prompt", ""), self.text()
        return {"prompt": prompt + text if isinstance(prompt, str) else [*prompt, text]}


@dataclass(eq=False)
class TextGeneration(_PromptGeneration):
    """Its events are single choices: `index`, `text`, `logprobs` and `finish_reason`."""

    prompts: Sequence[str]
    """Each prompt's text, for the echo and for the offsets of log-probabilities."""
    top_logprobs: int | None
    echo: bool
    chat_scores: bool = False
    """Whether log-probabilities take the shape that they have in a chat."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._each, self.choices = self.choices, self.choices * len(self.prompts)
        prompts = [prompt for prompt in self.prompts for _ in range(self._each)]
        self._offsets = [len(prompt) for prompt in prompts]
        self._echoes = dict(enumerate(prompts)) if self.echo else {}
        self._held: defaultdict[int, list[Json]] = defaultdict(list)

    def feed(self, event: Json, out: list[Json]) -> None:
        if "choices" not in event:
            event = _as_openai(event)
        index, top = 0, self.top_logprobs
        for choice in event["choices"]:
            index, text, reason = choice["index"], choice["text"], choice.get("finish_reason")
            scores = None if top is None else self._scores(choice, top)
            if text:
                self._text.append(text)
                self.advance(event)
            elif not reason:
                continue
            if self._echoes:
                text = self._echoes.pop(index, "") + text
            if reason:
                self.finished += 1
            out.append({"index": index, "text": text, "logprobs": scores, "finish_reason": reason})
        if usage := event.get("usage"):
            self.report(event, usage, index // self._each)

    def finish(self, out: list[Json]) -> None:
        self.feed({"choices": [{"index": 0, "text": "", "finish_reason": "length"}]}, out)

    def insert(self, text: str, out: list[Json]) -> None:
        self.feed({"choices": [{"index": 0, "text": text}]}, out)

    def next_call(self) -> EngineRequest | None:
        self._held.clear()
        return super().next_call()

    def _scores(self, choice: Json, top: int) -> Json | None:
        # Scores wait for their text, which the engine holds back while it may be a stop string.
        index = choice["index"]
        self._held[index] += (choice.get("logprobs") or {}).get("content") or ()
        if not choice["text"]:
            return None
        if self.chat_scores:
            return logprobs.for_chat(self._held.pop(index), top)
        shaped = logprobs.for_text(self._held.pop(index), top, self._offsets[index])
        self._offsets[index] += len(choice["text"])
        return shaped


@dataclass(eq=False)
class NativeGeneration(_PromptGeneration):
    """Its events are the engine's own, with the counts of all attempts and no file path."""

    with_timings: bool

    def feed(self, event: Json, out: list[Json]) -> None:
        if text := event.get("content"):
            self._text.append(text)
            self.advance(event)
        if event.get("stop"):
            self.finished = 1
            self.report(event, _as_openai(event)["usage"])
            event["model"] = self.request.name
        elif not self.with_timings:
            event.pop("timings", None)
        if self.resumed:
            usage = self.usage()
            event["tokens_predicted"] = usage["completion_tokens"]
            event["tokens_evaluated"] = usage["prompt_tokens"]
            event.pop("prompt", None)
        out.append(event)

    def finish(self, out: list[Json]) -> None:
        self.feed({"index": 0, "content": "", "stop": True, "stop_type": "limit"}, out)

    def insert(self, text: str, out: list[Json]) -> None:
        self.feed({"index": 0, "content": text, "stop": False}, out)


def merge_text(events: list[Json]) -> list[Json]:
    """The choices of a whole reply."""
    choices = []
    for pieces in by_index(events):
        scores = [piece["logprobs"] for piece in pieces if piece["logprobs"]]
        merged = (
            {name: [x for each in scores for x in each[name]] for name in scores[0]}
            if scores
            else None
        )
        choices.append(
            pieces[-1] | {"text": "".join(p["text"] for p in pieces), "logprobs": merged}
        )
    return choices


def text_route(request: AdmittedRequest, prompt: object, suffix: str) -> tuple[str, Json]:
    """The engine's path and input fields for a prompt, which a suffix makes an infill."""
    if not suffix:
        return "/v1/completions", {"prompt": prompt}
    check_infill(request, "suffix")
    return "/infill", {"input_prefix": prompt, "input_suffix": suffix}


def check_infill(request: AdmittedRequest, param: str | None) -> None:
    if not request.facts.infill:
        raise BadRequest(
            f"The model '{request.name}' has no fill-in-the-middle tokens, so it can't use a "
            "suffix. Use a code model that has them.",
            code="infill_not_supported",
            param=param,
        )


def _as_openai(event: Json) -> Json:
    choice = {
        "index": event.get("index", 0),
        "text": event.get("content", ""),
        "logprobs": {"content": event.get("completion_probabilities")},
    }
    shaped = {"choices": [choice], "timings": event.get("timings")}
    if event.get("stop"):
        choice["finish_reason"] = "length" if event.get("stop_type") == "limit" else "stop"
        shaped["usage"] = {
            "prompt_tokens": event.get("tokens_evaluated", 0),
            "completion_tokens": event.get("tokens_predicted", 0),
            "prompt_tokens_details": {
                "cached_tokens": (event.get("timings") or {}).get("cache_n", 0)
            },
        }
    return shaped
