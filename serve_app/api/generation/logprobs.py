"""The engine's token scores in OpenAI's two shapes."""

from serve_app.api.body import Json

IMPOSSIBLE = -9999.0


def for_chat(scores: list[Json], top: int) -> Json:
    content = [
        _entry(score) | {"top_logprobs": [_entry(s) for s in score.get("top_logprobs", ())[:top]]}
        for score in scores
    ]
    return {"content": content, "refusal": None}


def for_text(scores: list[Json], top: int, offset: int) -> Json:
    shaped: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
    for score in scores:
        best = {s["token"]: _value(s) for s in reversed(score.get("top_logprobs", ())[:top])}
        shaped["tokens"].append(score["token"])
        shaped["token_logprobs"].append(_value(score))
        shaped["top_logprobs"].append(best | {score["token"]: _value(score)})
        shaped["text_offset"].append(offset)
        offset += len(score["token"])
    return shaped


def _entry(score: Json) -> Json:
    return {"token": score["token"], "logprob": _value(score), "bytes": score.get("bytes")}


def _value(score: Json) -> float:
    # JSON has no infinity, so the engine writes null or the lowest float.
    value = score.get("logprob")
    return IMPOSSIBLE if value is None else float(max(value, IMPOSSIBLE))
