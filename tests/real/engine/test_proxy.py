from tests.support.engines import ask, chat, content, make_plan, running
from tests.support.proxy import proxy

__all__ = ["proxy"]


async def test_no_traffic_of_an_engine_goes_to_a_proxy(each_engine, chat_gguf, proxy):
    async with running(make_plan(each_engine, chat_gguf, slots=1)) as supervisor:
        assert content(await ask(supervisor, chat("Hello")))
    assert proxy.seen == []
