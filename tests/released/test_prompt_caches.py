"""A request that the first release saved a prompt cache for still finds it."""

import json

import pytest

from tests.released import internals
from tests.released.machine import V1

# Each has the settings of one replica, and the requests that it saved.
CASES = json.loads((V1 / "prompts.json").read_text())


def logged(api, request, key):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    response = api.post(request["path"], headers, **request["body"])
    assert response.status_code == 200, response.text
    return json.loads(internals.log_line(api, response))


def start(case, monkeypatch):
    for name, value in case["env"].items():
        monkeypatch.setenv(name, value)
    return internals.ingress({"m": case["args"]}, model="m", **case["ingress"])


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_same_request_is_not_computed_again(fake_llama, case, monkeypatch):
    with start(case, monkeypatch) as api:
        lines = {name: logged(api, one, case["key"]) for name, one in case["requests"].items()}
    # An engine always computes the last token of a prompt.
    computed = {name: line["prompt_tokens"] - line["cached_tokens"] for name, line in lines.items()}
    assert computed == dict.fromkeys(case["requests"], 1)


def test_a_follow_up_finds_the_earlier_turns(fake_llama, monkeypatch):
    case = CASES["chat"]
    earlier = case["requests"]["plain"]
    turns = [{"role": "assistant", "content": "t0 t1 "}, {"role": "user", "content": "Go on"}]
    body = earlier["body"] | {"messages": earlier["body"]["messages"] + turns}
    with start(case, monkeypatch) as api:
        line = logged(api, earlier | {"body": body}, case["key"])
    assert line["prompt_tokens"] - line["cached_tokens"] == len(["<user>", "Go", "on", "<reply>"])


def test_another_key_finds_nothing(fake_llama, monkeypatch):
    case = CASES["chat"]
    with start(case, monkeypatch) as api:
        line = logged(api, case["requests"]["plain"], "sk-rotated")
    assert line["cached_tokens"] <= 1 < line["prompt_tokens"]


def test_a_warm_up_prompt_is_restored_and_not_saved_again(v1, fake_llama):
    def entries():
        return {path.name: path.stat().st_ino for path in v1.glob("kv/*/*.kv")}

    before = entries()
    with internals.ingress({"m": json.loads((v1 / "warmup.json").read_text())}):
        pass
    assert entries() == before
