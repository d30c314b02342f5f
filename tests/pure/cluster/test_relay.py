import asyncio
from contextlib import aclosing, asynccontextmanager

from serve_app.cluster.routing.messages import MAX_MESSAGE
from serve_app.cluster.routing.relay import Relay
from serve_app.engine.calls import Head
from serve_app.errors import EngineLost


class Engine:
    """Sends what is put on its queue, until None."""

    def __init__(self, *chunks):
        self.queue, self.left = asyncio.Queue(), asyncio.Event()
        for chunk in chunks:
            self.queue.put_nowait(chunk)

    @asynccontextmanager
    async def reply(self):
        try:
            yield Head(200), self._body()
        finally:
            self.left.set()

    async def _body(self):
        while (chunk := await self.queue.get()) is not None:
            if isinstance(chunk, Exception):
                raise chunk
            yield chunk
            await asyncio.sleep(0)

    def messages(self, **options):
        return aclosing(Relay("r1", window_s=3600, **options).messages(self.reply()))


async def test_the_first_chunks_and_the_end_go_at_once_and_the_rest_together():
    engine = Engine()
    async with engine.messages() as messages:
        for text in (b"role", b"first", b"second"):
            engine.queue.put_nowait(text)
            message = await anext(messages)
            assert (message.body, message.head) == (text, Head(200) if text == b"role" else None)
        for chunk in (b"a", b"b", b"c", None):
            engine.queue.put_nowait(chunk)
        assert [(m.body, m.last) async for m in messages] == [(b"abc", True)]


async def test_progress_events_do_not_delay_the_first_token():
    engine = Engine()
    async with engine.messages() as messages:
        for text in (*[b'data: {"prompt_progress":{}}'] * 5, b"role", b"first"):
            engine.queue.put_nowait(text)
            assert (await anext(messages)).body == text


async def test_a_reply_that_no_client_reads_along_is_one_message():
    async with Engine(b"role", b"a", b"b", None).messages(buffered=True) as messages:
        assert [(m.body, m.head, m.last) async for m in messages] == [(b"roleab", Head(200), True)]


async def test_the_slot_is_freed_before_the_reader_has_caught_up():
    engine = Engine(b"a", b"b", None)
    async with engine.messages() as messages:
        await anext(messages)
        await engine.left.wait()


async def test_a_slow_reader_holds_the_engine_back_and_loses_nothing():
    chunks = [bytes([n]) * (MAX_MESSAGE // 2 + 1) for n in range(20)]
    engine = Engine(*chunks, None)
    async with engine.messages() as messages:
        bodies = [(await anext(messages)).body]
        for _ in range(200):
            await asyncio.sleep(0)
        assert engine.queue.qsize() > 15
        bodies += [message.body async for message in messages]
    assert b"".join(bodies) == b"".join(chunks) and max(map(len, bodies)) <= MAX_MESSAGE


async def test_a_loss_comes_after_everything_that_was_read():
    async with Engine(b"a", b"b", EngineLost("gone")).messages() as messages:
        received = [message async for message in messages]
    assert b"".join(m.body for m in received) == b"ab" and received[-1].error.message == "gone"


async def test_leaving_stops_the_engine():
    engine = Engine(b"a")
    async with engine.messages() as messages:
        await anext(messages)
    await engine.left.wait()
