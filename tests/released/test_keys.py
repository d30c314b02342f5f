"""A key file that the first release read means the same, and each key keeps its tenant."""

import json

import pytest

from tests.released import internals
from tests.released.machine import V1

# By secret: the name that the first release logged, and the tenant that it saved caches under.
KEYS = json.loads((V1 / "tenants.json").read_text())


@pytest.fixture
def api(fake_llama, monkeypatch):
    monkeypatch.setenv("DROVER_API_KEYS", "sk-first, sk-second")
    model = {"source": "./sources/small.gguf", "aliases": ["small"]}
    with internals.ingress({"m": model}, model="m", api_keys_file="keys.yaml") as api:
        yield api


def ask(api, secret):
    return api.post("/v1/completions", {"x-api-key": secret}, prompt="Hello", max_tokens=1)


def test_each_key_has_the_same_name_and_tenant(api):
    found = {}
    for secret in KEYS:
        response = ask(api, secret)
        assert response.status_code == 200, response.text
        name = json.loads(internals.log_line(api, response))["key"]
        found[secret] = {"name": name, "tenant": internals.last_tenant(api)}
    assert found == KEYS


def test_each_key_has_the_same_limits(api):
    def refusal(secret):
        return ask(api, secret).json().get("error", {}).get("code")

    assert refusal("sk-unknown") == "invalid_api_key"
    assert refusal("sk-elsewhere") == "model_not_allowed"
    assert [refusal("sk-slow"), refusal("sk-slow")] == [None, "rate_limit_exceeded"]
    with api.open("/v1/completions", {"x-api-key": "sk-single"}, prompt="FAKE:hold") as held:
        assert held.status_code == 200
        assert refusal("sk-single") == "concurrency_limit_exceeded"
