"""Queues, hang-ups, silence and slow readers."""

import asyncio
import json
import select
import socket
from dataclasses import replace

import pytest

from serve_app.errors import Unavailable
from tests.support.api_clients import CHAT, Streamed, error_of, events_in, user
from tests.support.fake_script import Cut, Raw
from tests.support.local_api import SCRIPT, model, run
from tests.support.waiting import soon

BATCH = {"x-drover-priority": "batch"}
KEYS = "keys: [{name: a, key: a}, {name: b, key: b}, {name: c, key: c, max_concurrent: 2}]"


def as_key(name):
    return {"authorization": f"Bearer {name}"}


@pytest.fixture
def begin():
    """Send a request, and return its socket once it is open in the ingress or answered."""
    connections = []

    def send(api, headers=None, text="go", **settings):
        before = api.arrived
        body = json.dumps({"model": "m", "messages": user(text)} | settings)
        lines = "".join(f"{name}: {value}\r\n" for name, value in (headers or {}).items())
        connection = socket.create_connection(("127.0.0.1", api.http.base_url.port), 10)
        connections.append(connection)
        head = f"POST {CHAT} HTTP/1.1\r\nhost: x\r\n{lines}content-length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        soon(lambda: api.arrived > before)
        run(asyncio.sleep(0))  # By then the request has gone as far as it can.
        return connection

    yield send
    for connection in connections:
        connection.close()


def answered(connection):
    return bool(select.select([connection], [], [], 0)[0])


def status(connection):
    return int(connection.recv(12)[9:])


def holding(serve, *models, **settings):
    api = serve(*models, **settings)
    api.backend.script.hold = True
    return api


@pytest.mark.parametrize(
    ("replicas", "ingresses", "max_queued", "room"),
    [(1, 1, 3, 5), (2, 1, 3, 7), (2, 2, 4, 4), (0, 1, 0, 2)],
)
def test_a_full_queue_is_a_429(serve, begin, replicas, ingresses, max_queued, room):
    api = holding(serve, model(slots=2, max_queued=max_queued, replicas=replicas), model("other"))
    api.backend.ingresses = ingresses
    waiting = [begin(api) for _ in range(room)]
    assert len(api.backend.calls) == room
    refused = api.post(CHAT, messages=user("go"), stream=True)
    assert error_of(refused, 429)["code"] == "queue_full"
    assert refused.headers["retry-after"] == "1"
    waiting.append(begin(api, model="other"))
    api.backend.script.hold = False
    assert [status(each) for each in waiting] == [200] * (room + 1)
    api.wait_until_idle()


def test_one_key_cannot_fill_the_queue_or_pass_its_concurrency(serve, begin, tmp_path):
    (tmp_path / "keys").write_text(KEYS)
    api = holding(serve, model(slots=2, max_queued=20), api_keys_file=str(tmp_path / "keys"))
    for _ in range(25):
        begin(api, as_key("a"))
    assert (api.open_requests(), len(api.backend.calls)) == (2 + 15, 4)
    first, _, third = (begin(api, as_key("c")) for _ in range(3))
    assert status(third) == 429
    assert not answered(begin(api, as_key("b")))
    first.close()
    soon(lambda: api.open_requests() == 19)
    assert not answered(begin(api, as_key("c")))
    assert {r.code for r in api.records} == {
        "queue_full",
        "concurrency_limit_exceeded",
        "client_left",
    }


def test_batch_work_is_held_in_order_apart_from_interactive_work(serve, begin):
    api = holding(serve, model(slots=2, max_queued=5))
    backend = api.backend

    def batch_order():
        bodies = zip(backend.calls, backend.bodies(), strict=True)
        return "".join(body["messages"][0]["content"] for call, body in bodies if call.background)

    batch = [begin(api, BATCH, str(n)) for n in range(9)]
    assert (batch_order(), status(batch[8])) == ("012", 429)
    live = [begin(api) for _ in range(7)]
    assert not any(map(answered, live))
    backend.script.released.append(1)
    assert status(batch[1]) == 200
    soon(lambda: batch_order() == "0123")
    batch[4].close()
    soon(lambda: any(record.status == 499 for record in api.records))
    backend.listed = [replace(backend.listed[0], replicas=2)]
    soon(lambda: batch_order() == "0123567")
    backend.script.hold = False
    api.wait_until_idle()
    assert sum(record.background for record in api.records) == 9


def test_held_batch_work_times_out(serve, begin):
    api = holding(serve, model(slots=1, queue_timeout_s=0.05))
    api.backend.ingresses = 9
    begin(api, BATCH)
    assert error_of(api.post(CHAT, BATCH, messages=user("go")), 503)["code"] == "queue_timeout"
    assert api.open_requests() == api.backend.running == 1


def test_a_model_that_cannot_start_is_a_503_that_says_why(serve):
    api = serve(replace(model(queue_timeout_s=7), facts=None, state="failed"))
    api.backend.errors = [Unavailable("the file is cut off")]
    response = api.post(CHAT, messages=user("go"), stream=True)
    assert error_of(response, 503)["message"] == "the file is cut off"
    ((name, timeout_s),) = api.backend.woken
    assert name == "m"
    assert 7 - api.record(response).duration_s <= timeout_s <= 7


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("queued", [False, True])
def test_a_client_that_leaves_cancels_its_call(api, begin, stream, queued):
    script = api.backend.script
    script.hold, script.plan = queued, [Raw(200, [b"".join(script.recite(CHAT)[:4]), None])]
    connection = begin(api, stream=stream)
    soon(lambda: api.backend.running == 1)
    if not queued:
        soon(lambda: any(exchange.pieces for exchange in api.backend.exchanges))
        assert not stream or status(connection) == 200
    connection.close()
    (record,) = soon(lambda: api.records)
    assert (record.status, record.code, record.model) == (499, "client_left", "m")
    assert record.generated_tokens == (0 if queued else 2)
    assert (api.backend.running, api.service.buffered) == (0, 0)
    assert api.open_requests() == 0


def test_a_reader_that_stalls_holds_the_engine_back_and_is_dropped(serve, begin):
    api, produced = serve(limits={"client_timeout_s": 0.2}), []
    event = {"choices": [{"index": 0, "delta": {"content": "x" * 100_000}, "finish_reason": None}]}

    def flood():
        for _ in range(2000):
            produced.append(1)
            yield f"data: {json.dumps(event)}\n\n".encode()

    api.backend.script.plan = [Raw(200, flood())]
    begin(api, stream=True)
    assert soon(lambda: api.records)[0].status == 499
    assert len(produced) < 300
    assert api.backend.running == 0


@pytest.mark.parametrize("replica", [None, "r0"])
def test_silence_is_filled_with_comments(serve, replica):
    api = holding(serve, keepalive_s=0.02)
    api.backend.takes_at_once = bool(replica)
    with api.open(CHAT, messages=user("go")) as response:
        lines = filter(None, response.iter_lines())
        assert [next(lines), next(lines)] == [": keep-alive"] * 2
        api.backend.script.hold = False
        assert Streamed.of(list(events_in(lines))).text() == SCRIPT
    assert response.headers["x-accel-buffering"] == "no"
    assert response.headers.get("x-drover-replica") == replica


def test_a_failure_after_comments_is_an_error_event(serve):
    api = holding(serve, keepalive_s=0.02)
    api.backend.script.plan, api.backend.errors = [Cut(0)], [None, Unavailable("no room")]
    with api.open(CHAT, messages=user("go")) as response:
        api.backend.script.hold = False
        (event,) = events_in(response.iter_lines())
    assert (event["error"]["message"], api.record(response).status) == ("no room", 503)


async def stream_directly(api, on_send):
    """With no socket between them, the client is never slow and each send is seen apart."""
    inbox, body = asyncio.Queue(), json.dumps({"messages": user("go"), "stream": True}).encode()
    inbox.put_nowait({"type": "http.request", "body": body})

    async def send(message):
        on_send(message.get("body", b""))

    await api.app({"type": "http", "method": "POST", "path": CHAT, "headers": []}, inbox.get, send)


async def test_comments_can_be_turned_off(serve):
    api, sent = holding(serve, keepalive_s=0, limits={"client_timeout_s": 0.05}), []
    request = asyncio.create_task(stream_directly(api, sent.append))
    while not (api.backend.running or request.done()):
        await asyncio.sleep(0)
    # Timers on one loop fire in order, so the stream's own comes due during this silence.
    await asyncio.sleep(0.15)
    api.backend.script.hold = False
    await request
    assert b"".join(sent).startswith(b"data: ")
    assert b"".join(sent).endswith(b"[DONE]\n\n")


async def test_each_chunk_from_the_engine_is_one_send(api):
    script, sent = api.backend.script, []
    pieces = script.recite(CHAT)
    script.plan = [Raw(200, [b"".join(pieces[:3]), None, b"".join(pieces[3:])])]

    def on_send(data):
        sent.append(data.count(b"data: "))
        script.released = [0]

    await stream_directly(api, on_send)
    assert sent == [0, 2, 9, 1, 0]
