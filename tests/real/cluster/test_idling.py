"""Sleep, scale to zero, and more models than hardware."""

import time

from tests.support.api_clients import CHAT, TEXT, user
from tests.support.cluster import alive, model_app, traffic
from tests.support.waiting import until

DOCUMENT = " ".join(f"Fact {n} is that {n} comes before {n + 1}." for n in range(25))


def test_a_model_sleeps_then_goes_to_zero_and_keeps_its_prompt_cache(cluster, tmp_path):
    idle = {"sleep_after_s": 0.5, "scaling": {"downscale_to_zero_delay_s": 4}}
    cluster.put(model_app("lazy", on="large", replicas=(0, 1), kv_store=str(tmp_path), **idle))
    until(lambda: cluster.listed().get("lazy", {}).get("state") == "idle")
    clients, history = cluster.clients("lazy"), user(DOCUMENT)
    for path in ("/v1/models", "/v1/models/lazy", "/health", "/ready"):
        assert clients.http.get(path).status_code == 200
    assert cluster.view("lazy").replicas == ()

    def turn():
        reply = clients.post(CHAT, messages=history, max_tokens=4)
        assert reply.status_code == 200, reply.text
        history.extend([reply.json()["choices"][0]["message"], *user("Go on.")])
        cached = reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
        return reply.headers["x-drover-replica"], cached

    first, _ = turn()
    pid = cluster.engines("lazy")[first]
    cluster.wait("lazy", lambda view: view.model.state == "asleep")
    assert not alive(pid)
    woken, cached = turn()
    assert woken == first and cached > 300

    cluster.wait("lazy", lambda view: not view.replicas)
    fresh, cached = turn()
    assert fresh != first and cached > 300


def test_two_models_that_each_need_the_whole_node_take_turns(cluster):
    whole = {"on": "small", "cpus": 2, "replicas": (0, 1), "switch_after_s": 2}
    whole["engine_args"] = "--threads 1"  # Two would spin against everything else on two cores.
    cluster.put(model_app("day", **whole), model_app("night", **whole))
    until(
        lambda: [cluster.listed().get(n, {}).get("state") for n in ("day", "night")] == ["idle"] * 2
    )

    def timed(name):
        began = time.monotonic()
        reply = cluster.clients(name).post(TEXT, prompt="a", max_tokens=1)
        assert reply.status_code == 200, reply.text
        return time.monotonic() - began

    cold, switch = timed("day"), timed("night")
    print(f"start from zero {cold:.1f} s, switch {switch:.1f} s")
    assert switch < 2 * cold + 2
    assert cluster.view("day").replicas == ()

    # Both are now busy without pause, so neither is ever idle.
    with traffic(cluster, "night", 2, 0.02) as nights, traffic(cluster, "day", 2, 0.02) as days:
        until(lambda: days)
        until(lambda: len(set(nights)) == 2)
    turn = days.count(days[0])
    assert turn > 10, "a turn must be long enough to be worth the start"
