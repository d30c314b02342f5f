import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app import errors
from serve_app.cluster.replies import plain, wire
from serve_app.cluster.replies.receiver import Receiver
from serve_app.cluster.replies.sender import Sender
from serve_app.cluster.routing import model_client
from serve_app.engine.calls import Head
from serve_app.errors import DroverError, EngineLost, Unavailable
from tests.support.certificates import write_certificate


class Engine:
    """Sends what is put on its queue, until None."""

    def __init__(self, *chunks):
        self.queue, self.left = asyncio.Queue(), asyncio.Event()
        for chunk in chunks:
            self.queue.put_nowait(chunk)

    @asynccontextmanager
    async def reply(self):
        try:
            yield Head(200, 0.5), self._body()
        finally:
            self.left.set()

    async def _body(self):
        while (chunk := await self.queue.get()) is not None:
            if isinstance(chunk, Exception):
                raise chunk
            yield chunk


@asynccontextmanager
async def connected():
    both = SimpleNamespace(receiver=Receiver("127.0.0.1"), unread=0)
    both.server = await both.receiver.serve()
    both.sender = Sender("r1", lambda: both.unread)

    def send(reply, engine, sender=both.sender, **wrong):
        address = replace(both.receiver.address, **wrong)
        return asyncio.create_task(sender.send(address, reply.number, engine.reply()))

    both.send = send
    try:
        async with asyncio.timeout(30):
            yield both
    finally:
        both.sender.close()
        both.server.close()


@pytest.fixture
async def link():
    async with connected() as both:
        yield both


async def whole(reply):
    return b"".join([chunk async for chunk in reply])


async def soon(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


async def test_many_replies_share_one_connection_and_stay_apart(link):
    async def one(number):
        with link.receiver.expect() as reply:
            sending = link.send(reply, Engine(*[b"%d " % number] * number, None))
            assert await reply.head() == Head(200, 0.5)
            assert await whole(reply) == b"%d " % number * number
            await sending
            return reply.connection

    (connection,) = set(await asyncio.gather(*map(one, range(50))))
    assert (connection.replica, link.receiver.replies) == ("r1", {})


async def test_the_slot_is_freed_before_the_client_has_read_anything(link):
    engine = Engine(b"a", b"b", None)
    with link.receiver.expect() as reply:
        await link.send(reply, engine)
        assert engine.left.is_set() and reply.whole and await whole(reply) == b"ab"


async def test_a_slow_client_holds_back_its_own_engine_call_alone_and_loses_nothing(link):
    chunks = [bytes([n]) * (wire.WINDOW // 2 + 1) for n in range(20)]
    engine = Engine(*chunks, None)
    with link.receiver.expect() as slow, link.receiver.expect() as other:
        sending = link.send(slow, engine)
        await slow.head()
        await link.send(other, Engine(b"mine", None))
        assert await whole(other) == b"mine" and engine.queue.qsize() == 19
        assert await whole(slow) == b"".join(chunks)
        await sending


async def test_an_error_comes_after_everything_that_was_read(link):
    with link.receiver.expect() as reply:
        await link.send(reply, Engine(b"a", b"b", EngineLost("gone")))
        assert await anext(reply) == b"ab"
        with pytest.raises(EngineLost, match="gone"):
            await anext(reply)


async def test_a_refusal_comes_in_place_of_the_head(link):
    @asynccontextmanager
    async def refused():
        raise Unavailable("no slot", code="queue_timeout")
        yield

    with link.receiver.expect() as reply:
        await link.send(reply, SimpleNamespace(reply=refused))
        with pytest.raises(Unavailable, match="no slot"):
            await reply.head()


@pytest.mark.parametrize(
    "kind", [k for k in vars(errors).values() if isinstance(k, type) and issubclass(k, DroverError)]
)
def test_every_error_arrives_as_it_was_raised(kind):
    sent = kind('a "line"\nwith é')
    sent.code, sent.param, sent.retry_after_s = "why", "where", 2.5
    received = plain.error_from_plain(json.loads(json.dumps(plain.error_to_plain(sent))))
    assert (type(received), str(received), vars(received)) == (kind, str(sent), vars(sent))


async def test_a_cancelled_call_stops_the_engine(link):
    engine = Engine(b"a")
    with link.receiver.expect() as reply:
        sending = link.send(reply, engine)
        await anext(reply)
        sending.cancel()
        await engine.left.wait()


async def test_a_cut_connection_fails_both_ends_and_the_next_call_makes_another(link):
    engine = Engine(b"a")
    with link.receiver.expect() as reply:
        sending = link.send(reply, engine)
        await anext(reply)
        reply.connection.transport.abort()
        with pytest.raises(EngineLost):
            await anext(reply)
        await soon(lambda: engine.queue.put_nowait(b"b") or sending.done())
        assert isinstance(sending.exception(), EngineLost) and engine.left.is_set()
    with link.receiver.expect() as reply:
        await link.send(reply, Engine(b"c", None))
        assert await whole(reply) == b"c"


async def test_without_the_secret_nothing_reaches_a_reply(link):
    with link.receiver.expect() as reply:
        with pytest.raises(EngineLost):
            await link.send(reply, Engine(b"forged", None), secret="0" * 32)
        await link.send(reply, Engine(b"real", None))
        assert await whole(reply) == b"real"


async def test_an_ingress_that_is_out_of_reach_is_named(link):
    link.server.close()
    with link.receiver.expect() as reply, pytest.raises(EngineLost, match=r"127\.0\.0\.1:\d+"):
        await link.send(reply, Engine(None))


@pytest.mark.parametrize("again", ["r1", "r2"])
async def test_two_answers_to_one_call_are_never_mixed(link, again):
    other = link.sender if again == "r1" else Sender(again, lambda: 0)
    with link.receiver.expect() as reply:
        sending = [link.send(reply, Engine(b"first"))]
        assert await anext(reply) == b"first"
        sending.append(link.send(reply, Engine(b"second"), other))
        with pytest.raises(EngineLost):
            await anext(reply)
    for task in sending:
        task.cancel()
    other.close()


async def test_the_ingress_learns_what_a_replica_has_yet_to_read(link):
    link.unread = 5000
    with link.receiver.expect() as reply:
        await link.send(reply, Engine(None))
    await soon(lambda: link.receiver.unread_tokens == {"r1": 5000})
    link.unread = 0
    await soon(lambda: link.receiver.unread_tokens == {"r1": 0})
    link.sender.close()
    await soon(lambda: not link.receiver.unread_tokens)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(0, 6), st.integers(0, 2**40), st.binary(max_size=30))),
    st.lists(st.integers(1, 40), min_size=1),
)
def test_frames_are_the_same_wherever_the_bytes_are_cut(frames, steps):
    received, protocol = [], wire.FrameProtocol()
    protocol.frame_received = lambda *frame: received.append(frame)
    data = b"".join(wire._HEADER.pack(kind, n, len(body)) + body for kind, n, body in frames)
    while data:
        steps.append(step := steps.pop(0))
        protocol.data_received(data[:step])
        data = data[step:]
    assert received == frames


def use_certificate(monkeypatch, file):
    write_certificate(file)
    monkeypatch.setenv("RAY_USE_TLS", "1")
    for variable in ("RAY_TLS_CA_CERT", "RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY"):
        monkeypatch.setenv(variable, str(file))


async def test_replies_are_encrypted_where_rays_traffic_is(monkeypatch, tmp_path):
    use_certificate(monkeypatch, tmp_path / "ours.pem")
    async with connected() as link:
        with link.receiver.expect() as reply:
            await link.send(reply, Engine(b"private", None))
            assert await whole(reply) == b"private"
            assert reply.connection.transport.get_extra_info("peercert")
        use_certificate(monkeypatch, tmp_path / "another.pem")
        with link.receiver.expect() as reply, pytest.raises(EngineLost, match="certificate"):
            await link.send(reply, Engine(None), Sender("r2", lambda: 0))


async def test_a_bug_in_a_replica_ends_its_reply(link):
    call = Mock(next=AsyncMock(side_effect=ValueError("a bug")))
    with link.receiver.expect() as reply, pytest.raises(DroverError, match="log has the cause"):
        await model_client._watch(call, reply)
        await reply.head()
