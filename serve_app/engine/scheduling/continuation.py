"""Finds out which chat replies a model's template can continue, and so which may be paused."""

import orjson

from serve_app.engine.process.client import Client

# Some templates trim a message, after which the model would write the white space again.
_THOUGHT, _ANSWER = "Sheep are many. ", "There are two.\n\n"


async def chat_obstacles(client: Client) -> tuple[bytes, ...] | None:
    """The fields after which a reply can't be continued, or None if no reply can."""
    if not await _continues(client, {"content": _ANSWER}, _ANSWER):
        return None
    thinking = {"content": "", "reasoning_content": _THOUGHT}
    keeps_thoughts = await _continues(client, thinking, _THOUGHT) and await _continues(
        client, thinking | {"content": _ANSWER}, _THOUGHT.strip(), _ANSWER
    )
    return (b'"tool_calls":',) if keeps_thoughts else (b'"tool_calls":', b'"reasoning_content":')


async def _continues(client: Client, reply: dict[str, str], *texts: str) -> bool:
    """Whether the prompt holds all these texts, and ends with the last."""
    messages = [{"role": "user", "content": "Count the sheep."}, {"role": "assistant"} | reply]
    asked = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    status, body = await client.fetch("/apply-template", asked)
    prompt: str = orjson.loads(body).get("prompt", "") if status == 200 else ""
    return prompt.endswith(texts[-1]) and all(text in prompt for text in texts)
