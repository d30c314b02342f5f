"""/tokenize and /detokenize, which take no slot."""

from serve_app.api.body import Json
from serve_app.api.generation import prompt_size
from serve_app.api.parsing.fields import Fields
from serve_app.api.parsing.prompts import is_prompt
from serve_app.api.parsing.sampling import check_tokens
from serve_app.api.request.stages import ApiRequest, EngineRequest


async def tokenize(request: ApiRequest, body: Json) -> Json:
    resolved, fields = request.resolve(body, None), Fields(body)
    if not is_prompt(content := fields.need("content")):
        raise fields.bad("content", "must be a string")
    names = ("add_special", "parse_special", "with_pieces")
    flags = {name: fields.flag(name) for name in names if name in fields}
    admitted = await resolved.admit()
    check_tokens(content, admitted.facts, "content")
    prompt_size.check_countable(admitted, content)
    return await admitted.fetch(EngineRequest("/tokenize", {"content": content} | flags, 0))


async def detokenize(request: ApiRequest, body: Json) -> Json:
    resolved, fields = request.resolve(body, None), Fields(body)
    fields.need("tokens")
    tokens = fields.array("tokens")
    if not all(type(token) is int for token in tokens):
        raise fields.bad("tokens", "must be an array of whole numbers")
    admitted = await resolved.admit()
    check_tokens(tokens, admitted.facts, "tokens")
    return await admitted.fetch(EngineRequest("/detokenize", {"tokens": tokens}, 0))
