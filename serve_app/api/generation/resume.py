"""The two ways to go on with a stream that was cut inside a tool call, a format or a grammar."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import replace

from serve_app.api.body import Json
from serve_app.api.generation import call_text
from serve_app.api.generation.base import Generation
from serve_app.api.generation.sent import Sent
from serve_app.api.grammars.remainder import remainder
from serve_app.api.grammars.rules import Malformed, TooCostly
from serve_app.api.parsing.conversation import is_prefilled
from serve_app.api.request.stages import AdmittedRequest, EngineRequest
from serve_app.engine.options.arguments import value_of
from serve_app.errors import DroverError

_STRUCTURE = frozenset({"tools", "grammar", "json_schema"})

Attempt = tuple[EngineRequest, Sent | None]
"""A call, and what its reply will say again."""
Way = Callable[[AdmittedRequest, Generation, EngineRequest], Awaitable[Attempt]]
"""Makes an attempt of the call that would continue plain text."""


def replay_seed(generation: Generation) -> Json:
    """A seed for a stream that may have to be replayed, unless somebody has chosen one."""
    body = generation.call.body
    if "seed" in body or generation.choices > 1 or _STRUCTURE.isdisjoint(body):
        return {}
    given = value_of(generation.request.model.config.engine_args, "-s", "--seed")
    return {"seed": secrets.randbelow(2**31)} if given in (None, "-1") else {}


async def replay(request: AdmittedRequest, generation: Generation, call: EngineRequest) -> Attempt:
    """Starts again with the same seed. Another batch can change a score, and so the reply."""
    return replace(call, body=generation.first_body()), generation.said()


async def go_on(request: AdmittedRequest, generation: Generation, call: EngineRequest) -> Attempt:
    """Gives the engine what was sent as a prompt, and holds the rest to the same rules."""
    try:
        if "messages" in call.body and "grammar" not in call.body:
            return await _under_chat_grammar(request, generation, call)
        return await _under_remaining_grammar(request, generation.said(), call), None
    except (Malformed, TooCostly) as error:
        raise DroverError(f"The reply's grammar {error}.") from None
    except (ValueError, RecursionError) as error:
        raise DroverError(f"The reply could not be taken up again: {error}.") from None


async def _under_remaining_grammar(
    request: AdmittedRequest, sent: Sent, call: EngineRequest
) -> EngineRequest:
    if sent.reasoning and sent.content:
        raise ValueError("the tags around its reasoning are not known")
    body = dict(call.body)
    if schema := body.pop("json_schema", None):
        # Only a reply shows the grammar that the engine makes of a schema.
        asked = {"prompt": "{", "n_predict": 1, "json_schema": schema}
        reply = await request.fetch_once(EngineRequest("/completion", asked))
        body["grammar"] = reply.get("generation_settings", {}).get("grammar", "")
    text = sent.reasoning + sent.content
    body["grammar"] = await asyncio.to_thread(remainder, body["grammar"], text)
    return replace(call, body=body)


async def _under_chat_grammar(
    request: AdmittedRequest, generation: Generation, call: EngineRequest
) -> Attempt:
    """The engine takes its grammar through a prefill. Its echo shows how it has read that."""
    body: Json = call.body | {"echo": True}
    sent = generation.said()
    if is_prefilled(asked := generation.call.body["messages"]):
        last = body["messages"][-1]
        sent = Sent(last["content"], last.get("reasoning_content", ""), sent.calls)
        asked = asked[:-1]
    text = sent.reasoning + sent.content + "".join(each.arguments for each in sent.calls)
    if await spells_control_token(request.fetch_once, text):
        raise ValueError("its text spells one of the model's control tokens")

    async def render(messages: list[Json]) -> str:
        given = {name: body[name] for name in ("tools", "chat_template_kwargs") if name in body}
        wanted = EngineRequest("/apply-template", given | {"messages": messages}, 0)
        return str((await request.fetch_once(wanted))["prompt"])

    if sent.calls:
        # The grammar of an optional call waits for the call to begin, which it would never see.
        body["tool_choice"] = "required"
        body["messages"] = [*asked, await call_text.prefill(sent, render)]
    return replace(call, body=body), sent


async def spells_control_token(
    fetch: Callable[[EngineRequest], Awaitable[Json]], text: str
) -> bool:
    """The engine aborts if the prefill of a format spells an end token, such as </s>."""
    plain, special = [
        await fetch(EngineRequest("/tokenize", {"content": text, "parse_special": parses}, 0))
        for parses in (False, True)
    ]
    return plain != special
