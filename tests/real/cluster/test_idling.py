"""Sleep, scale to zero, and more models than hardware."""

from concurrent.futures import ThreadPoolExecutor

from serve_app.cluster.ray_compat import controller, speedups
from serve_app.cluster.state import discovery
from tests.support.api_clients import CHAT, TEXT, user
from tests.support.cluster import alive, model_app
from tests.support.waiting import until

DOCUMENT = " ".join(f"Fact {n} is that {n} comes before {n + 1}." for n in range(25))


async def test_the_controller_can_be_made_to_run_a_round(shared, caplog):
    caplog.set_level("INFO", "drover.scaling")
    await controller.run_rounds([0])
    assert speedups.enabled() and "early round" not in caplog.text
    assert shared.details()["applications"]["smollm2"]["status"] == "RUNNING"


def test_serves_details_are_read_again_only_after_a_change(cluster, monkeypatch):
    reads, details, poller = [], controller.details, discovery.Poller()
    monkeypatch.setattr(controller, "details", lambda s: reads.append(s) or details(s))

    def reads_nothing():
        before = len(reads)
        return all(poller.read(30).models for _ in range(5)) and len(reads) == before

    until(reads_nothing)
    cluster.put(model_app("new", on="large", replicas=(0, 1)))
    # Well within the time after which a poller reads them anyway.
    until(lambda: (view := poller.read(30).models.get("new")) and view.at_zero, 45)
    until(reads_nothing)


def test_a_model_sleeps_then_goes_to_zero_and_keeps_its_prompt_cache(cluster, tmp_path):
    idle = {"sleep_after_s": 0.5, "scaling": {"downscale_to_zero_delay_s": 6}}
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

    with ThreadPoolExecutor(1) as pool:
        opening = pool.submit(turn)
        engines = until(lambda: cluster.engines("lazy"))  # Afterwards it may be asleep already.
    first, _ = opening.result()
    cluster.wait("lazy", lambda view: view.model.state == "asleep")
    assert not alive(engines[first])
    woken, cached = turn()
    assert woken == first and cached > 300

    node = cluster.view("lazy").replicas[0].node
    cluster.wait("lazy", lambda view: not view.replicas)
    spare = cluster.spare(node)
    fresh, cached = turn()
    assert fresh != first and cached > 300
    assert cluster.worker("lazy") == spare


def test_two_models_that_each_need_the_whole_node_take_turns(cluster):
    # An idle model is evicted at once. If it were given its turn, the request would time out.
    whole = {"on": "small", "cpus": 2, "replicas": (0, 1), "switch_after_s": 3600}
    whole["engine_args"] = "--threads 1"  # Two would spin against everything else on two cores.
    cluster.put(model_app("day", **whole), model_app("night", **whole))
    until(
        lambda: [cluster.listed().get(n, {}).get("state") for n in ("day", "night")] == ["idle"] * 2
    )

    for name in ("day", "night"):
        reply = cluster.clients(name).post(TEXT, prompt="a", max_tokens=1)
        assert reply.status_code == 200, reply.text
    assert cluster.view("day").replicas == ()
