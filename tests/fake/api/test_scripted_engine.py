"""The API over the fake executable, scripted while it runs."""

from contextlib import closing

from tests.support import fake_engine
from tests.support.api_clients import CHAT, user
from tests.support.engines import fake_binary
from tests.support.fake_script import Cut
from tests.support.local_api import EngineBackend, serving


def test_a_tool_is_called_and_its_result_is_answered_across_a_cut(tmp_path):
    call = {"id": "c", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    calling = [("tool_calls", [call | {"index": 0}])]
    answer = [("content", text) for text in ("It", " is", "", " noon")]
    tools = [{"type": "function", "function": {"name": "clock"}}]
    with closing(EngineBackend(fake_binary(tmp_path))) as backend:
        backend.add("m", tmp_path / "m.gguf", engine_args=["--fake-functions"])
        plan = [calling, Cut(3, events=True, quietly=True)]
        fake_engine.script(backend.snapshot("m").pid, tokens=answer, plan=plan)
        with serving(backend, model="m") as api:
            first = api.stream(CHAT, messages=user("When?"), tools=tools)
            assert first.choices()[1]["delta"]["tool_calls"] == calling[0][1]
            assert first.finish() == "tool_calls"
            result = {"role": "tool", "tool_call_id": "c", "content": "12:00"}
            messages = [*user("When?"), {"role": "assistant", "tool_calls": [call]}, result]
            second = api.stream(CHAT, messages=messages, tools=tools)
            assert (second.text(), second.usage["completion_tokens"]) == ("It is noon", 4)
            api.wait_until_idle()
            assert [record.failovers for record in api.records] == [0, 1]
