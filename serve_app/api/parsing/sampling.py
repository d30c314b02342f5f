"""The settings that all generating routes share. Only those listed here reach an engine."""

from typing import Any

from serve_app.api.body import Json
from serve_app.api.parsing.constraints import for_schema, read_grammar
from serve_app.api.parsing.fields import INT_MAX, Fields
from serve_app.api.parsing.formats import read_format
from serve_app.api.request.stages import AdmittedRequest
from serve_app.engine.calls import Facts
from serve_app.errors import BadRequest

MAX_LOGPROBS = 20
MAX_STOPS = 256
_MOST_BIASED_TEXT = 1_000_000
"""The engine tokenises it."""

_NUMBERS = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "typical_p": (0, 1),
    "top_n_sigma": (-1, 1000),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "repeat_penalty": (0.001, 100),
    "xtc_probability": (0, 1),
    "xtc_threshold": (0, 1),
    "dynatemp_range": (0, 100),
    "dynatemp_exponent": (0, 100),
    "dry_multiplier": (0, 100),
    "dry_base": (0, 100),
    "mirostat_tau": (0, 100),
    "mirostat_eta": (0, 100),
    "adaptive_target": (-1, 1),
    "adaptive_decay": (0, 0.99),
}
_INTEGERS = {
    "top_k": (-1, INT_MAX),
    "min_keep": (0, INT_MAX),
    "mirostat": (0, 2),
    "dry_allowed_length": (0, INT_MAX),
    "dry_penalty_last_n": (-1, INT_MAX),
    "repeat_last_n": (-1, INT_MAX),
    "n_indent": (0, INT_MAX),
    "t_max_predict_ms": (-1, INT_MAX),
}
_FLAGS = ("ignore_eos", "cache_prompt")
_LISTS = ("samplers", "dry_sequence_breakers")
_LIMITS = (
    "max_completion_tokens",
    "max_tokens",
    "n_predict",
    "max_new_tokens",
    "max_output_tokens",
)
_SYNONYMS = {"repetition_penalty": "repeat_penalty", "mirostat_mode": "mirostat", "n_cmpl": "n"}

KNOWN = frozenset(
    {*_NUMBERS, *_INTEGERS, *_FLAGS, *_LISTS, *_LIMITS, *_SYNONYMS}
    | {"model", "stream", "stream_options", "n", "seed", "stop", "logit_bias", "grammar"}
    | {"json_schema", "response_format", "prompt_cache_key", "timings_per_token"}
)
PASSED_ON = KNOWN - {"stream", "stream_options", "n", "n_cmpl"}
"""What a route that is translated to a chat hands over as it is."""
REFUSED = {
    "lora": "the operator chooses the adapters",
    "min_tokens": "the engine has no lower bound on length; see 'ignore_eos'",
    "use_beam_search": "the engine has no beam search",
    "truncate_prompt_tokens": "shorten the prompt yourself",
    "include_stop_str_in_output": "a reply ends before its stop string",
    "prompt_logprobs": "the engine does not score prompts",
    **dict.fromkeys(
        ("stop_token_ids", "bad_words", "allowed_token_ids"), "use 'stop' or 'logit_bias'"
    ),
    **dict.fromkeys(
        ("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"),
        "use 'response_format' or 'grammar'",
    ),
    **dict.fromkeys(("grammar_lazy", "grammar_triggers"), "a grammar applies from the start"),
}


def read_sampling(fields: Fields, *, least_tokens: int = 1) -> Json:
    """The engine's form of these settings. `fitted` completes it."""
    body, form = read_unconstrained(fields, least_tokens=least_tokens), read_format(fields)
    body |= read_grammar(fields, has_format=bool(form))
    return body | (for_schema(form.fitted.schema, form.param) if form else {})


def read_unconstrained(fields: Fields, *, least_tokens: int = 1) -> Json:
    """The same without the format or grammar, which a chat has to combine with its tools."""
    if not _SYNONYMS.keys().isdisjoint(fields.values):
        given = {_SYNONYMS[name]: fields.get(name) for name in _SYNONYMS if name in fields}
        fields = fields.derived(fields.values | given)
    body: Json = {}
    for name, value in fields.values.items():
        if value is None:
            continue
        if name in _NUMBERS:
            body[name] = fields.number(name, *_NUMBERS[name])
        elif name in _INTEGERS:
            body[name] = fields.integer(name, *_INTEGERS[name])
        elif name in _FLAGS:
            body[name] = fields.flag(name)
        elif name in _LISTS and fields.texts(name, MAX_STOPS):
            body[name] = value if name == "samplers" else fields.texts(name, MAX_STOPS)
        elif name in _LIMITS and value != -1:
            limit = fields.integer(name, least_tokens) or 0
            body["max_tokens"] = min(limit, body.get("max_tokens", limit))
    if (n := fields.integer("n", 1) or 1) > 1:
        body["n"] = n
    if (seed := fields.integer("seed", -(2**63))) not in (None, -1):
        # The engine's seeds have 32 bits, and the highest means "random".
        body["seed"] = (seed or 0) % (2**32 - 1)
    if stop := [text for text in fields.texts("stop", MAX_STOPS) if text]:
        body["stop"] = stop
    if "logit_bias" in fields:
        body["logit_bias"] = _logit_bias(fields)
    return body


def fitted(settings: Json, request: AdmittedRequest) -> Json:
    """The settings, held to the operator's limits and to what this model has."""
    body, config, facts = dict(settings), request.model.config, request.facts
    if (limit := body.get("max_tokens", config.default_max_tokens)) is not None:
        body["max_tokens"] = min(limit, facts.context)
    if body.get("n", 1) > facts.slots:
        raise BadRequest(
            f"'n' is {body['n']}, but this model generates at most {facts.slots} choices at once "
            "(its `slots`). Send several requests, or set `slots` in its config.",
            param="n",
        )
    for name in ("repeat_last_n", "dry_penalty_last_n"):
        # The engine allocates a buffer of this length.
        if name in body and not 0 <= body[name] <= facts.context:
            body[name] = facts.context
    if "logit_bias" in body:
        check_tokens([token for token, _ in body["logit_bias"]], facts, "logit_bias")
    if "n_probs" in body and config.speculates:
        raise BadRequest(
            f"'{request.name}' uses speculative decoding, with which the engine gives no "
            "log-probabilities for most tokens. Leave them out, or use a model without it.",
            code="unsupported_parameter",
            param="logprobs",
        )
    return body


def check_one_choice(fields: Fields) -> None:
    for name in ("n", "n_cmpl"):
        if (fields.integer(name, 1) or 1) > 1:
            raise fields.unsupported(name, "use /v1/chat/completions for several choices")


def check_tokens(prompt: str | list[Any], facts: Facts, param: str) -> None:
    for item in prompt if isinstance(prompt, list) else ():
        if isinstance(item, int) and not 0 <= item < facts.vocab_size:
            raise BadRequest(
                f"'{param}' holds the token {item}, but this model's tokens run from 0 to "
                f"{facts.vocab_size - 1}. It may come from another tokenizer.",
                param=param,
            )


def _logit_bias(fields: Fields) -> list[list[Any]]:
    value = fields.get("logit_bias")
    if isinstance(value, dict):
        value = [[_token_or_text(name), bias] for name, bias in value.items()]
    if not isinstance(value, list) or not all(map(_is_bias, value)):
        raise fields.bad("logit_bias", "must map token ids to numbers from -100 to 100")
    if sum(len(text) for text, _ in value if isinstance(text, str)) > _MOST_BIASED_TEXT:
        raise fields.bad("logit_bias", f"has over {_MOST_BIASED_TEXT:,} characters; use token ids")
    return value


def _token_or_text(name: str) -> int | str:
    return int(name) if len(name) < 19 and name.removeprefix("-").isdecimal() else name


def _is_bias(pair: Any) -> bool:
    if not (isinstance(pair, list) and len(pair) == 2 and type(pair[0]) in (int, str)):
        return False
    return pair[1] is False or (type(pair[1]) in (int, float) and -100 <= pair[1] <= 100)
