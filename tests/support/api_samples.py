"""A valid request for each route that uses most of its fields, for tests to damage."""

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
_FUNCTION = {"name": "weather", "description": "The weather.", "parameters": SCHEMA}
_PNG = "data:image/png;base64,QUJD"
_SAMPLING = {
    "max_tokens": 1,
    "temperature": 0.5,
    "top_k": 5,
    "seed": 1,
    "stop": ["x"],
    "logit_bias": {"5": 1},
    "samplers": ["top_k"],
    "repetition_penalty": 1.1,
    "stream": False,
    "stream_options": {"include_usage": True},
    "prompt_cache_key": "k",
}
_NAMESPACE = {"type": "namespace", "name": "sky", "tools": [{"type": "function"} | _FUNCTION]}
_OLLAMA = {
    "options": {"num_predict": 1, "num_ctx": 8192, "temperature": 0.5, "stop": ["x"]},
    "format": SCHEMA,
    "think": "low",
    "stream": False,
    "keep_alive": "5m",
    "logprobs": True,
}
_MESSAGES = {
    "max_tokens": 1,
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        {"role": "user", "content": "Hi"},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm", "signature": ""},
                {"type": "tool_use", "id": "c", "name": "weather", "input": {"city": "Rome"}},
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "c", "content": "Sun", "is_error": False},
                {"type": "document", "source": {"type": "text", "data": "Rain"}},
            ],
        },
    ],
    "stop_sequences": ["x"],
    "tools": [{"name": "weather", "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "weather", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 9},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
}
SAMPLES = {
    "/v1/chat/completions": _SAMPLING
    | {
        "messages": [
            {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
            {"role": "user", "name": "a", "content": [{"type": "image_url", "image_url": _PNG}]},
            {
                "role": "assistant",
                "tool_calls": [{"id": "c", "function": {"name": "weather", "arguments": "{}"}}],
            },
            {"role": "tool", "tool_call_id": "c", "content": "Sun"},
        ],
        "n": 1,
        "logprobs": True,
        "top_logprobs": 1,
        "tools": [{"type": "function", "function": _FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "parallel_tool_calls": False,
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "reasoning_effort": "low",
        "chat_template_kwargs": {"enable_thinking": False},
    },
    "/v1/completions": _SAMPLING
    | {"prompt": ["a", [1, 2]], "logprobs": 1, "echo": False, "parameters": {"top_p": 0.9}},
    "/completion": _SAMPLING | {"prompt": [1, "a"], "n_probs": 1, "response_fields": ["content"]},
    "/infill": _SAMPLING
    | {"input_prefix": "a", "input_suffix": "b", "input_extra": [{"filename": "f", "text": "c"}]},
    "/tokenize": {"content": "a", "add_special": True, "with_pieces": True},
    "/detokenize": {"tokens": [1, 2]},
    "/v1/embeddings": {"input": ["a", "b"], "dimensions": 4, "encoding_format": "base64"},
    "/v1/rerank": {"query": "a", "documents": ["b", {"text": "c"}], "top_n": 1},
    "/v1/messages": _MESSAGES,
    "/v1/messages/count_tokens": _MESSAGES,
    "/v1/responses": {
        "max_output_tokens": 1,
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
            {"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "Sun"},
        ],
        "tools": [{"type": "function", "strict": True} | _FUNCTION],
        "tool_choice": {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"name": "weather"}],
        },
        "text": {"format": {"type": "json_schema", "name": "w", "schema": SCHEMA}},
        "reasoning": {"effort": "low"},
        "include": ["message.output_text.logprobs"],
        "metadata": {"a": "b"},
    },
    "/v1/responses/input_tokens": {
        "input": [
            {"role": "user", "content": [{"type": "input_image", "image_url": _PNG}]},
            {"type": "custom_tool_call", "call_id": "c", "name": "edit", "input": "x"},
            {"type": "custom_tool_call_output", "call_id": "c", "output": "Done"},
            {"type": "tool_search_output", "call_id": "d", "tools": [_NAMESPACE]},
            {"type": "configuration_update", "tools": {"remove": [{"name": "edit"}]}},
        ],
        "tools": [{"type": "custom", "name": "edit", "format": {"type": "text"}}, _NAMESPACE],
    },
    "/v1/responses/compact": {"input": [{"role": "user", "content": "Hi"}], "instructions": "a"},
    "/api/chat": _OLLAMA
    | {
        "messages": [
            {"role": "user", "content": "Hi", "images": ["QUJD"]},
            {
                "role": "assistant",
                "thinking": "Hm",
                "tool_calls": [{"function": {"name": "weather", "arguments": {"city": "Rome"}}}],
            },
            {"role": "tool", "tool_name": "weather", "content": "Sun"},
        ],
        "tools": [{"type": "function", "function": _FUNCTION}],
    },
    "/api/generate": _OLLAMA
    | {"prompt": "a", "system": "Be brief.", "images": ["QUJD"], "raw": False, "context": []},
    "/api/embed": {"input": ["a", "b"], "dimensions": 4, "truncate": True},
}


def places(value):
    """Every (container, key) within a JSON value."""
    if not isinstance(value, dict | list):
        return []
    keys = value if isinstance(value, dict) else range(len(value))
    return [place for key in keys for place in [(value, key), *places(value[key])]]
