"""The API through Serve's default proxy and handles."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import httpx
import pytest

from tests.support.api_clients import OFFERS_HTTP2, TEXT, error_of, turn, user
from tests.support.engines import option
from tests.support.waiting import until

BATCH = {"x-drover-priority": "batch"}


def report(cluster):
    (replica,) = cluster.view("smollm2").running
    return replica.report


def decode_steps(cluster):
    (pid,) = cluster.engines("smollm2").values()
    with httpx.Client(transport=httpx.HTTPTransport(uds=option(pid, "--host"))) as engine:
        metrics = engine.get("http://engine/metrics").text
    return float(re.search(r"(?m)^llamacpp:n_decode_total (\S+)", metrics)[1])


def test_routes_by_model_and_alias(shared):
    sdk = shared.clients().openai
    question = user("What is the capital of France?")
    reply = sdk.chat.completions.create(model="team/chat", messages=question, temperature=0)
    assert reply.model == "team/chat" and "Paris" in reply.choices[0].message.content
    assert len(sdk.embeddings.create(model="minilm", input="a cat").data[0].embedding) == 384
    message = shared.clients().anthropic.messages.create(
        model="smollm2", messages=user("Tell a long story."), max_tokens=4
    )
    assert message.usage.output_tokens == 4
    assert error_of(shared.clients("nope").post(TEXT, prompt="a"), 404)["code"] == "model_not_found"


def test_a_request_that_offers_http2_keeps_its_body(shared):
    reply = shared.clients("smollm2").post(TEXT, OFFERS_HTTP2, prompt="a", max_tokens=1)
    assert reply.status_code == 200


def test_ollamas_client_and_a_websocket(shared):
    clients = shared.clients()
    assert (
        clients.ollama.generate("smollm2:latest", "Hi", options={"num_predict": 2}).eval_count == 2
    )
    details = clients.ollama.show("smollm2").details
    assert (details.family, details.quantization_level) == ("llama", "Q8_0")
    with clients.socket() as socket:
        first = turn(socket, model="smollm2", input="Hi", max_output_tokens=2)
        more = {"input": "More", "max_output_tokens": 2, "previous_response_id": first["id"]}
        assert turn(socket, model="smollm2", **more)["usage"]["output_tokens"] == 2


def test_only_health_needs_no_key(shared):
    assert httpx.get(f"{shared.url}/health").status_code == 200
    assert httpx.get(f"{shared.url}/ready").status_code == 200
    error_of(httpx.post(shared.url + TEXT, json={"model": "smollm2", "prompt": "a"}), 401)


def test_a_reply_has_one_request_id_and_names_its_replica(shared):
    reply = shared.clients("smollm2").post(
        TEXT, {"x-request-id": "mine-1"}, prompt="a", max_tokens=1
    )
    assert reply.headers.get_list("x-request-id") == ["mine-1"]
    assert reply.headers["x-drover-replica"] in shared.engines("smollm2")


def test_bodies_past_the_limit_of_grpc_pass_both_ways(shared):
    reply = shared.clients("smollm2").post("/tokenize", content="a b " * 1_100_000)
    assert len(reply.request.content) > 2**22 < len(reply.content)
    assert len(reply.json()["tokens"]) == 2_200_001


def test_a_body_past_the_stated_limit_is_refused(shared):
    body = json.dumps({"model": "smollm2", "prompt": "a" * 65 * 2**20})
    error_of(shared.clients().http.post(TEXT, content=body), 413)


def test_a_request_passes_batch_work_that_fills_the_replica_and_that_work_ends_whole(shared):
    clients, ask = shared.clients("smollm2"), {"prompt": "1, 2, 3,", "ignore_eos": True}

    def batch_line():
        return shared.clients("smollm2").post(TEXT, BATCH, **ask, max_tokens=250)

    with ThreadPoolExecutor(4) as pool:
        lines = [pool.submit(batch_line) for _ in range(4)]
        until(lambda: report(shared).busy == 4)
        assert clients.post(TEXT, **ask, max_tokens=1).status_code == 200
        assert not any(line.done() for line in lines)
    assert [line.result().json()["usage"]["completion_tokens"] for line in lines] == [250] * 4
    until(lambda: report(shared).busy == shared.in_flight("smollm2") == 0)


@pytest.mark.parametrize("stream", [True, False])
def test_clients_that_leave_stop_their_generation(shared, stream):
    body = {"model": "smollm2", "prompt": "Once", "max_tokens": 2000, "ignore_eos": True}
    headers = {"authorization": f"Bearer {shared.key}", "content-type": "application/json"}

    def load():
        now = report(shared)
        return now.busy, now.queued, shared.in_flight("smollm2")

    before = decode_steps(shared)
    # No client leaves before all have arrived, since the first to go would change the counts.
    with ExitStack() as clients:
        for _ in range(13):
            client = clients.enter_context(closing(HTTPConnection("127.0.0.1", shared.port)))
            client.request("POST", TEXT, json.dumps(body | {"stream": stream}), headers)
        # Four hold the slots, six wait in the replica, and the others in Serve's router.
        until(lambda: load() == (4, 6, 13), what=load)
    until(lambda: report(shared).busy == report(shared).queued == 0)
    until(lambda: shared.in_flight("smollm2") == 0)
    # Even one reply that ran to its end would have taken 2,000 steps.
    assert decode_steps(shared) - before < 2000
