"""Usage, the limits that rest on it, and /metrics."""

from datetime import date, timedelta

import pytest

from serve_app.api.access import usage
from tests.support.api_clients import CHAT, MESSAGES, RESPONSES, TEXT, error_of, events_in, user
from tests.support.fake_script import Cut, Raw
from tests.support.waiting import soon

COUNTS = ("requests", "prompt_tokens", "cached_tokens", "generated_tokens")
ONE = (1, 11, 4, 12)


def used(client, days=30):
    rows = client.http.get(f"/usage?days={days}").json()["usage"]
    return {(row["key"], row["model"]): tuple(row[name] for name in COUNTS) for row in rows}


def ask(client, **body):
    return client.post(CHAT, messages=user("go"), **body)


def test_every_protocol_counts_what_its_reply_said(api):
    said = [
        ask(api).json()["usage"]["total_tokens"],
        api.stream(TEXT, prompt="go").usage["total_tokens"],
        api.post(RESPONSES, input="go").json()["usage"]["total_tokens"],
    ]
    message = api.post(MESSAGES, messages=user("go"), max_tokens=99).json()["usage"]
    said.append(sum(message[f"{n}_tokens"] for n in ("input", "cache_read_input", "output")))
    last = api.post("/api/chat", messages=user("go"), stream=False).json()
    said.append(last["prompt_eval_count"] + last["eval_count"])
    assert error_of(api.post(CHAT, messages="go"), 400)
    api.wait_until_idle()
    assert used(api) == {("ann", "m"): tuple(5 * n for n in ONE)}
    assert sum(said) == 5 * 23


def test_a_failover_counts_once_and_a_hang_up_counts_what_was_generated(api):
    script = api.backend.script
    script.plan = [Cut(6, events=True)]
    said = api.stream(CHAT, messages=user("go")).usage
    assert len(api.backend.calls) == 2
    script.plan = [Raw(200, [*script.recite(CHAT)[:5], None])]
    with api.open(CHAT, messages=user("go"), model="other") as response:
        text = ""
        for event in events_in(response.iter_lines()):
            if (text := text + (event["choices"][0]["delta"].get("content") or "")) == " ha ha":
                break
    api.wait_until_idle()
    cached = said["prompt_tokens_details"]["cached_tokens"]
    assert used(api) == {
        ("ann", "m"): (1, said["prompt_tokens"], cached, said["completion_tokens"]),
        ("ann", "other"): (1, 11, 4, 3),
    }


def test_only_an_admin_sees_other_keys(api):
    for key in ("ann", "bob"):
        api.record(ask(api.as_key(key)))
    assert used(api) == {("ann", "m"): ONE}
    assert used(api.as_key("boss")) == {("ann", "m"): ONE, ("bob", "m"): ONE}
    assert error_of(api.as_key(None).http.get("/usage"), 401)
    assert error_of(api.http.get("/usage?days=0"), 400)["param"] == "days"


def test_the_days_tokens_hold_across_replicas_and_restarts(start, stored, monkeypatch):
    first, second = start(**stored, key="bob"), start(**stored, key="bob")
    headers = ask(first).headers
    assert [headers[f"x-ratelimit-{n}-tokens"] for n in ("limit", "remaining")] == ["50", "27"]
    assert [headers[f"x-ratelimit-{n}-requests"] for n in ("limit", "remaining")] == ["60", "59"]
    assert headers["x-ratelimit-reset-requests"] == "1s"
    soon(lambda: second.service.usage.tokens_today("bob", 2) == 23)
    assert [ask(second).status_code for _ in range(3)] == [200, 200, 429]
    soon(lambda: first.service.usage.tokens_today("bob", 2) == 69)
    first.stop(), second.stop()

    third = start(**stored, key="bob")
    refused = ask(third)
    assert error_of(refused, 429)["code"] == "token_limit_exceeded"
    assert refused.headers["x-ratelimit-remaining-tokens"] == "0"
    assert 0 < int(refused.headers["retry-after"]) <= 86400
    assert used(third) == {("bob", "m"): tuple(3 * n for n in ONE)}
    assert "x-ratelimit-limit-tokens" not in ask(third.as_key("ann")).headers

    tomorrow = usage.today() + timedelta(1)
    monkeypatch.setattr(usage, "today", lambda: tomorrow)
    third.record(ask(third))
    days = [date.fromisoformat(row["day"]) for row in third.http.get("/usage").json()["usage"]]
    assert days == [tomorrow - timedelta(1), tomorrow]


def test_a_server_without_state_stores_nothing_and_says_so(start, state_home):
    api = start()
    api.record(ask(api))
    assert (used(api), api.http.get("/usage").json()["stored"]) == ({("ann", "m"): ONE}, False)
    assert api.post(RESPONSES, input="go", store=True).json()["store"] is False
    for path in ("/v1/files", "/v1/batches", "/v1/responses/resp_1"):
        assert error_of(api.http.get(path), 400)["code"] == "not_stored"
    assert not state_home.exists()


@pytest.mark.parametrize(
    ("key", "seen"), [("boss", {"ann", "bob", "-"}), ("ann", {"ann", "-"}), (None, None)]
)
def test_metrics_join_every_node_and_hide_other_keys(start, key, seen):
    head = "# HELP ray_drover_x_total X.\n# TYPE ray_drover_x_total counter\n"
    api = start()
    api.pages = [
        head + 'ray_drover_x_total{key="ann",model="m"} 1\nray_node_cpu 3\n',
        head + 'ray_drover_x_total{key="bob",model="m"} 2\nray_drover_x_total{model="m"} 3\n',
    ]
    reply = api.as_key(key).http.get("/metrics")
    if not key:
        assert error_of(reply, 401)
        return
    samples = [line for line in reply.text.splitlines() if not line.startswith("#")]
    assert {s.partition('key="')[2].partition('"')[0] or "-" for s in samples} == seen
    assert reply.text.count("# TYPE") == 1 and "ray_node_cpu" not in reply.text
