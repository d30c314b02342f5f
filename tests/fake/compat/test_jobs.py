"""RunPod jobs, through /runsync and through the handler that the SDK is given."""

import pytest

from serve_app.cluster.launcher.local_node import free_port
from serve_app.compat.runpod.worker import Worker
from tests.support.api_clients import CHAT, Streamed, events_in, user
from tests.support.compat import environment, serving_extras
from tests.support.fake_script import Cut, Raw
from tests.support.local_api import SCRIPT, FakeBackend


@pytest.fixture
def api():
    settings = {"default_model": "m", "any_model_name": True}
    with (
        environment(DROVER_API_KEYS="k"),
        serving_extras(FakeBackend(), key="k", **settings) as api,
    ):
        yield api


@pytest.fixture(params=["runsync", "sdk"])
def job(request, api):
    """Runs a job, and gives its outputs or {"error": message}."""

    async def run(given):
        if request.param == "sdk":
            return await Worker(api.url, api.key).whole({"id": "1", "input": given})
        response = api.post("/runsync", input=given)
        reply = response.json()
        assert reply["status"] == ("COMPLETED" if response.status_code == 200 else "FAILED")
        return reply.get("output") or {"error": reply["error"]}

    return run


async def test_each_form_of_input(job):
    (text,) = await job({"prompt": "go"})
    assert text["choices"][0]["text"] == SCRIPT
    (chat,) = await job({"messages": user("Hi"), "max_tokens": 2})
    assert chat["choices"][0]["message"]["content"] == " ha"
    body = {"model": "anything", "messages": user("Hi")}
    (routed,) = await job({"openai_route": CHAT, "openai_input": body})
    assert (routed["model"], routed["choices"][0]["message"]["content"]) == ("anything", SCRIPT)
    (listed,) = await job({"openai_route": "/v1/models"})
    assert [model["id"] for model in listed["data"]] == ["m"]


async def test_a_stream_is_whole_events_even_across_a_lost_engine(job, api):
    api.backend.script.plan = [Cut(4, events=True)]
    outputs = await job({"messages": user("Hi"), "stream": True})
    assert all(text.startswith("data: ") and text.count("\n") == 2 for text in outputs)
    assert Streamed.of(events_in("".join(outputs).split("\n"))).text() == SCRIPT
    assert len(api.backend.calls) == 2


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (None, "must be a JSON object"),
        ({}, "needs 'prompt'"),
        ({"openai_route": "/runsync", "openai_input": {}}, "must be one of"),
        ({"prompt": "go", "temperature": "hot"}, "'temperature' must be a number"),
    ],
)
async def test_a_bad_job_fails_with_the_reason(job, given, message):
    assert message in (await job(given))["error"]


async def test_an_error_inside_a_stream_fails_the_job(job, api):
    begun = api.backend.script.recite(CHAT)[:4]
    api.backend.script.plan = [Raw(200, [*begun, b'data: {"error": {"message": "on fire"}}\n\n'])]
    assert "on fire" in (await job({"messages": user("Hi"), "stream": True}))["error"]


async def test_a_job_needs_the_key(job, api):
    api.key, api.http.headers["authorization"] = "wrong", "Bearer wrong"
    assert "not valid" in (await job({"prompt": "go"}))["error"]
    assert not api.backend.calls


async def test_the_handler_reports_an_endpoint_that_is_gone():
    worker = Worker(f"http://127.0.0.1:{free_port()}", None)
    assert (
        "connection to Drover failed" in (await worker.whole({"input": {"prompt": "a"}}))["error"]
    )


@pytest.mark.parametrize("path", ["/runsync", "/abc/runsync", "/v2/abc/runsync"])
def test_the_sdks_paths_and_nested_sampling_params(path):
    with serving_extras(FakeBackend()) as api:
        job = {"prompt": "go", "sampling_params": {"max_tokens": 2, "stop": ["5"]}}
        (reply,) = api.post(path, input=job).json()["output"]
        assert (reply["usage"]["completion_tokens"], api.backend.bodies()[0]["stop"]) == (2, ["5"])
        assert api.post("/v2/abc/openai/v1/completions", prompt="go").status_code == 200
