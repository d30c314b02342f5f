"""Requests in every protocol, each of which checks that its reply is whole and right."""

import json
import time
from pathlib import Path

from tests.support.api_clients import (
    CHAT,
    MESSAGES,
    RESPONSES,
    TEXT,
    error_of,
    events_in,
    turn,
    user,
)
from tests.support.batches import submit
from tests.support.waiting import until

# The model goes on counting, so a repeated or lost token shows in the text.
COUNTING = "1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25"
NEXT = "".join(f" {n}" for n in range(26, 99))
BEGUN = [*user("Count to 99."), {"role": "assistant", "content": COUNTING}]
CITIES = ["Paris", "Rome", "Oslo"]
PLACE = {"type": "object", "properties": {"city": {"enum": CITIES}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": PLACE}}


def template(folder):
    """A chat template with tools, which has no reasoning and leaves its messages as they are."""
    path = Path(folder, "tools.jinja")
    path.write_text(
        "{% if tools %}<|im_start|>system\nCall a function with <tool_call>\n"
        '{"name": NAME, "arguments": OBJECT}\n</tool_call>. The functions:\n'
        "{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
        "{% for c in m.tool_calls or [] %}<tool_call>\n"
        '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n'
        "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    return str(path)


def ok(response):
    assert response.status_code == 200, response.text
    return response.json()


def text(api, n):
    reply = api.whole(TEXT, prompt=COUNTING, max_tokens=n, temperature=0)
    assert (reply.choices[0].text, reply.usage.completion_tokens) == (NEXT[:n], n)


def text_stream(api, n):
    stream = api.stream(TEXT, prompt=COUNTING, max_tokens=n, temperature=0)
    assert (stream.text(), stream.usage["completion_tokens"]) == (NEXT[:n], n)


def chat_stream(api, n):
    stream = api.stream(CHAT, messages=BEGUN, max_tokens=n, temperature=0)
    assert (stream.text(), stream.usage["completion_tokens"]) == (NEXT[:n], n)


def anthropic_stream(api, n):
    events = api.events(MESSAGES, messages=BEGUN, max_tokens=n, temperature=0)
    pieces = [e["delta"]["text"] for e in events if e["type"] == "content_block_delta"]
    assert ("".join(pieces), events[-1]["type"]) == (NEXT[:n], "message_stop"), events[-1]


def ollama_stream(api, n):
    options = {"num_predict": n, "temperature": 0, "repeat_penalty": 1}
    with api.open("/api/chat", messages=BEGUN, options=options) as response:
        parts = [json.loads(line) for line in response.iter_lines() if line]
    assert parts[-1].get("eval_count") == n, parts[-1]
    assert "".join(part["message"]["content"] for part in parts) == NEXT[:n]


def llama_cpp(api, n):
    reply = ok(api.post("/completion", prompt=COUNTING, n_predict=n, temperature=0))
    assert (reply["content"], reply["tokens_predicted"]) == (NEXT[:n], n)


def stored_response(api, n):
    *events, last = api.events(RESPONSES, input="Tell a story.", max_output_tokens=n, store=True)
    assert "response" in last and not last["response"]["error"], last
    written = "".join(e["delta"] for e in events if e["type"] == "response.output_text.delta")
    stored = ok(api.http.get(f"{RESPONSES}/{last['response']['id']}"))
    assert stored == last["response"]
    assert written == "".join(c["text"] for item in stored["output"] for c in item["content"])
    following = {"input": "Go on.", "max_output_tokens": 1, "previous_response_id": stored["id"]}
    usage = ok(api.post(RESPONSES, **following))["usage"]
    assert usage["input_tokens"] > stored["usage"]["input_tokens"]


def websocket(api, n):
    with api.socket() as socket:
        response = turn(socket, model=api.model, input="Hi", max_output_tokens=n, temperature=0)
    assert response["usage"]["output_tokens"] <= n and response["output"], response


def tool_call(api, n):
    ask = {"messages": user("Rome?"), "tools": [WEATHER], "tool_choice": WEATHER}
    stream = api.stream(CHAT, max_tokens=100, **ask)
    calls = [d["function"] for c in stream.choices() for d in c["delta"].get("tool_calls", ())]
    assert (calls[0]["name"], stream.finish()) == ("weather", "tool_calls")
    assert json.loads("".join(call["arguments"] for call in calls))["city"] in CITIES


def json_format(api, n):
    wanted = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}
    stream = api.stream(CHAT, messages=user("Rome?"), response_format=wanted, max_tokens=100)
    assert json.loads(stream.text())["city"] in CITIES


def embedding(api, n):
    reply = ok(api.post("/v1/embeddings", model="embed", input=f"sentence {n}"))
    assert len(reply["data"][0]["embedding"]) == 384


def hang_up(api, n):
    with api.open(TEXT, prompt=COUNTING, max_tokens=500, ignore_eos=True) as response:
        assert "choices" in next(events_in(response.iter_lines()))


WEIGHTS = {
    **dict.fromkeys((text, llama_cpp, text_stream, chat_stream), 4),
    **dict.fromkeys((anthropic_stream, ollama_stream, embedding), 4),
    **dict.fromkeys((stored_response, tool_call, json_format), 2),
    **dict.fromkeys((websocket, hang_up), 1),
}


def batch(api, lines):
    """Runs a stored batch to its end."""
    sdk = api.openai.with_options(max_retries=10)
    body = {"model": api.model, "prompt": COUNTING, "max_tokens": 3, "temperature": 0}
    started = submit(sdk, [body] * lines)

    def ended():
        time.sleep(1)
        found = sdk.batches.retrieve(started.id)
        return found.status not in ("validating", "in_progress", "finalizing") and found

    done = until(ended, 900)
    assert (done.status, done.error_file_id) == ("completed", None), done
    results = map(json.loads, sdk.files.content(done.output_file_id).text.splitlines())
    found = [(r["custom_id"], r["response"]["body"]["choices"][0]["text"]) for r in results]
    assert sorted(found) == sorted((f"c{n}", NEXT[:3]) for n in range(lines))


def costly_requests(api):
    """Each of these once held up everyone else."""

    def formatted(schema):
        wanted = {"type": "json_schema", "json_schema": {"name": "choice", "schema": schema}}
        return api.post(CHAT, messages=user("Choose."), response_format=wanted, max_tokens=40)

    choices = [f"choice {n}" for n in range(10_000)]
    reply = ok(formatted({"enum": choices}))
    assert json.loads(reply["choices"][0]["message"]["content"]) in choices
    assert error_of(formatted({"enum": ["x" * 10**7]}), 400)["code"] == "too_complex"
    ok(api.post(TEXT, prompt="a", max_tokens=12, grammar='root ::= (([a-z]+ " "?)*)* "."'))
    too_long = api.post(TEXT, prompt="word " * 12 * 10**6)
    assert error_of(too_long, 400)["code"] == "context_length_exceeded"
