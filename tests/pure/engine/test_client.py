import asyncio
import select
import socket
from contextlib import asynccontextmanager, closing
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app.engine.process.client import Exchange
from serve_app.errors import EngineLost

PIECES = st.lists(
    st.lists(st.sampled_from([b"\r\n", b"0", b"data", b"\r"]), min_size=1).map(b"".join)
)


def read_all(exchange):
    """Whatever has arrived is read without waiting, so this needs no event loop."""
    body = b""
    while True:
        try:
            exchange.__anext__().send(None)
        except StopIteration as piece:
            body += piece.value
        except StopAsyncIteration:
            return body


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(PIECES, st.booleans(), st.lists(st.integers(1, 12), min_size=1))
def test_the_body_is_the_same_wherever_the_bytes_are_cut(pieces, chunked, steps):
    body = b"".join(pieces)
    wire = b"HTTP/1.1 201 X\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
    if chunked:
        wire = b"HTTP/1.1 201 X\r\nTransfer-Encoding: chunked\r\n\r\n"
        wire += b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in [*pieces, b""])
    ends = []
    exchange = Exchange(ends.append)
    while wire and not exchange.ended:
        steps.append(step := steps.pop(0))
        exchange.data_received(wire[:step])
        wire = wire[step:]
    assert (exchange.status, read_all(exchange), ends) == (201, body, [exchange])


async def test_a_cut_reply_gives_what_arrived_and_then_fails():
    exchange = Exchange()
    exchange.data_received(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n")
    exchange.connection_lost(None)
    assert await anext(exchange) == b"hi"
    with pytest.raises(EngineLost):
        await anext(exchange)


@pytest.mark.parametrize("notice", ["writes", "hangs up"])
def test_an_abandoned_exchange_ends_once_the_engine_notices(notice):
    ends, transport = [], Mock(**{"get_write_buffer_size.return_value": 0})
    exchange = Exchange(ends.append)
    exchange.connection_made(transport)
    exchange.abandon()
    assert (transport.write_eof.called, exchange.waiting, ends) == (True, True, [])
    if notice == "writes":
        exchange.data_received(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n")
    else:
        exchange.connection_lost(None)
    assert (transport.abort.called, ends) == (True, [exchange])


HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


@asynccontextmanager
async def paced(window_s):
    """An exchange, and a function that writes to it as an engine would."""
    ours, engine = socket.socketpair()
    exchange = Exchange()
    exchange.window_s = window_s
    await asyncio.get_running_loop().create_unix_connection(lambda: exchange, sock=ours)

    async def write(piece):
        engine.sendall(b"%x\r\n%s\r\n" % (len(piece), piece))
        if not piece:
            engine.close()
        await asyncio.sleep(0.01)

    with engine, closing(exchange):
        engine.sendall(HEAD)
        async with asyncio.timeout(30):
            yield exchange, write


@pytest.mark.skipif(not hasattr(select, "epoll"), reason="elsewhere a rest is always short")
async def test_the_first_pieces_and_the_end_are_read_at_once_and_the_rest_together():
    async with paced(10**9) as (exchange, write):
        for piece in (*[b'data: {"prompt_progress":{}}'] * 5, b"role", b"first", b"second"):
            await write(piece)
            assert await anext(exchange) == piece
        before = exchange.pieces
        for piece in (b"a", b"b", b"c"):
            await write(piece)
        assert exchange.pieces == before
        await write(b"")
        assert [piece async for piece in exchange] == [b"abc"]


async def test_a_resting_stream_is_read_when_its_window_ends():
    async with paced(0.03) as (exchange, write):
        for number in range(10):
            await write(b"%d" % number)
            assert await anext(exchange) == b"%d" % number


async def test_a_stream_that_is_closed_while_it_rests_leaves_its_socket_number_usable():
    for _ in range(3):
        async with paced(10**9) as (exchange, write):
            for _ in range(3):
                await write(b"x")
                await anext(exchange)
        await asyncio.sleep(0)
