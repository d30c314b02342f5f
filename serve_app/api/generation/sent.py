"""What a stream has sent, and how to skip that in a reply that says it again."""

from dataclasses import dataclass, field

from serve_app.api.body import Json
from serve_app.errors import DroverError


@dataclass(frozen=True, slots=True)
class SentCall:
    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Sent:
    content: str = ""
    reasoning: str = ""
    calls: list[SentCall] = field(default_factory=list)
    """Those that the engine parsed. Forced ones are still text here."""


class Diverged(DroverError):
    def __init__(self) -> None:
        super().__init__("A new engine did not write again what was already sent.")


class Overlap:
    """Takes the sent part out of an engine's events, and raises if they say anything else."""

    def __init__(self, sent: Sent) -> None:
        self._calls = len(sent.calls)
        self._left = {"reasoning_content": sent.reasoning, "content": sent.content}
        # A template puts white space of its own around the texts that are finished.
        self._finished = {"content"} if sent.calls else set()
        if sent.calls or sent.content:
            self._finished.add("reasoning_content")
        for part in self._finished:
            self._left[part] = "".join(self._left[part].split())
        for index, call in enumerate(sent.calls):
            self._left |= {f"name {index}": call.name, f"arguments {index}": call.arguments}

    @property
    def passed(self) -> bool:
        return not any(self._left.values())

    def skip(self, event: Json) -> bool:
        """Leaves only what is new in the event, and says whether that is anything."""
        # llama.cpp's own events are not divided into choices.
        (choice,) = event.get("choices") or [event]
        texts, new = choice.get("delta", choice), False
        for name in ("reasoning_content", "content", "text"):
            if texts.get(name):
                texts[name] = self._beyond("content" if name == "text" else name, texts[name])
                new = new or bool(texts[name])
        if calls := texts.get("tool_calls"):
            kept = (self._call_beyond({"index": n} | call) for n, call in enumerate(calls))
            texts["tool_calls"] = [call for call in kept if call]
            new = new or bool(texts["tool_calls"])
        new = new or bool(choice.get("finish_reason") or event.get("stop"))
        if new and not self.passed:
            raise Diverged
        return new

    def _call_beyond(self, call: Json) -> Json | None:
        index, function = call["index"], call.get("function", {})
        if index >= self._calls:
            return call
        if self._beyond(f"name {index}", function.get("name") or ""):
            raise Diverged
        # The client keeps the id that it was given first.
        arguments = self._beyond(f"arguments {index}", function.get("arguments") or "")
        if arguments and index < self._calls - 1:
            raise Diverged
        return {"index": index, "function": {"arguments": arguments}} if arguments else None

    def _beyond(self, part: str, text: str) -> str:
        left, finished = self._left[part], part in self._finished
        if finished:
            text = "".join(text.split())
        if not (left.startswith(text) or (text.startswith(left) and not finished)):
            raise Diverged
        self._left[part] = left[len(text) :]
        return text[len(left) :]
