"""A long prompt beside a stream, on real engines."""

import asyncio
import re
from contextlib import asynccontextmanager
from itertools import product

import pytest

from serve_app.engine.scheduling import policy, slot_queue
from serve_app.engine.scheduling.scheduled_call import ScheduledCall
from tests.support import assets, shapes
from tests.support.engines import ask, chat, content, make_plan, post, running, until_working

FIELDS = {"stream": True, "return_progress": True}
CALL = {"streamed": True, "rereads": True}
STORY = "The fox ran over the hill and far away. "
SMALL_WINDOW = "--override-kv gemma3.attention.sliding_window=int:32 -ub 128"


@pytest.fixture(autouse=True)
def short_gaps(monkeypatch):
    """Every batch is too long, and every piece is the smallest."""
    monkeypatch.setattr(slot_queue, "GAP_S", 0)
    monkeypatch.setattr(policy, "_PIECE_S", 0)


@asynccontextmanager
async def streaming(supervisor):
    call = chat("Go on.", call=CALL, max_tokens=4000, ignore_eos=True, **FIELDS)
    async with supervisor.call(call) as (_, body):
        while not re.search(rb'"content":"', await anext(body)):
            pass

        async def drain():
            async for _ in body:
                pass

        draining = asyncio.create_task(drain())
        yield
        draining.cancel()
    await until_working(supervisor, 0)


@pytest.fixture
def reports(monkeypatch):
    """The engine's own progress on pieces."""
    found, note = [], ScheduledCall.note_piece

    def noting(self, piece, progress, total):
        found.append(progress)
        return note(self, piece, progress, total)

    monkeypatch.setattr(ScheduledCall, "note_piece", noting)
    return found


def cached(events):
    """At first, as usage has it, and in the end."""
    first = next(event["prompt_progress"] for event in events if "prompt_progress" in event)
    return first["cache"], events[-1]["timings"]["cache_n"]


def total(events):
    return events[-1]["timings"]["cache_n"] + events[-1]["timings"]["prompt_n"]


@pytest.mark.parametrize(
    ("build", "name"), [*product(assets.BUILDS, ["vision", "hybrid"]), ("default", "sliding")]
)
async def test_pieces_are_read_once_and_a_follow_up_stays_cached(build, name, reports):
    files = {"mmproj": shapes.projector()} if name == "vision" else {}
    flags = SMALL_WINDOW if name == "sliding" else ""
    plan = make_plan(
        assets.binary(build), shapes.path(name), slots=2, engine_args=flags, plan=files
    )
    async with running(plan) as supervisor, streaming(supervisor):
        turns = [STORY * 30]
        first = await ask(supervisor, chat(*turns, call=CALL, **FIELDS))
        ends = sorted({report["total"] for report in reports})
        assert len(ends) >= 2 and cached(first)[0] < 30 and cached(first)[1] == ends[-1]
        assert sorted({report["cache"] for report in reports})[1:] == ends[:-1]

        turns += [content(first), "And then? " + STORY * 26]
        second = await ask(supervisor, chat(*turns, call=CALL, **FIELDS))
        assert total(first) - 8 <= cached(second)[0] < cached(second)[1]


@pytest.mark.parametrize("stored", [False, True])
async def test_a_prompt_that_was_hung_up_on_goes_on_in_its_slot(
    each_engine, chat_gguf, reports, stored, tmp_path
):
    store = str(tmp_path) if stored else None
    plan = make_plan(each_engine, chat_gguf, slots=3, engine_args="-b 128", kv_store=store)
    async with running(plan) as supervisor, streaming(supervisor):
        body = {"prompt": STORY * 70, "max_tokens": 2} | FIELDS
        events = await ask(supervisor, post("/v1/completions", body, prefixes=("story",), **CALL))
        assert min(report["cache"] for report in reports) > 100
        assert cached(events) == (0, reports[-1]["total"])
        assert events[-1]["usage"]["completion_tokens"] == 2
