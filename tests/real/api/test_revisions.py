from pathlib import Path

import pytest

from tests.support import shapes
from tests.support.api_clients import CHAT, Streamed, events_in, user
from tests.support.local_api import EngineBackend, serving

COUNTED = "".join(f", {n}" for n in range(6, 40))
MESSAGES = [*user("Count from 1 to 99."), {"role": "assistant", "content": "1, 2, 3, 4, 5"}]


def updated_under_a_stream(engine, before, after, **settings):
    """The stream's events, and then a whole reply."""
    backend, events = EngineBackend(engine), []
    try:
        backend.add("chat", before, slots=2)
        backend.add("next", after, **{"slots": 2} | settings)
        with serving(backend, model="chat") as api:
            with api.open(CHAT, messages=MESSAGES, temperature=0, max_tokens=56) as response:
                for event in events_in(response.iter_lines()):
                    events.append(event)
                    if len(events) == 3:
                        backend.update("chat", "next")
            assert api.record(response).failovers == 1
            return events, api.whole(CHAT, messages=MESSAGES, max_tokens=1)
    finally:
        backend.close()


def test_other_slots_and_context_continue_a_stream(engine, chat_gguf):
    events, _ = updated_under_a_stream(engine, chat_gguf, chat_gguf, slots=1, context=256)
    assert Streamed.of(events).text() == COUNTED[:56]


@pytest.mark.parametrize("other", ["template", "weights"])
def test_another_model_ends_a_stream(engine, chat_gguf, other):
    if other == "template":
        after, settings = chat_gguf, {"chat_template": str(Path(__file__).with_name("tools.jinja"))}
    else:
        after, settings = shapes.path("hybrid"), {}
    (*chunks, last), whole = updated_under_a_stream(engine, chat_gguf, after, **settings)
    assert last["error"]["code"] == "model_changed"
    assert COUNTED.startswith(Streamed(chunks).text())
    assert whole.usage.completion_tokens == 1
