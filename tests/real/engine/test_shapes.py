import base64

import pytest

from serve_app.engine.prompt_cache.kv_store import KvStoreClient
from tests.support import shapes
from tests.support.engines import ask, chat, content, make_plan, running, until, until_state

STORY = "The fox ran over the hill and far away. " * 4
NEW_TOKENS = 24
"""A short question, its template, and the few tokens since the engine's last checkpoint."""
# Filling the real window is too slow. With these, the sliding layers keep 256 tokens.
SMALL_WINDOW = "--override-kv gemma3.attention.sliding_window=int:32 -ub 64"


def shape_plan(engine, name, **config):
    files = {"mmproj": shapes.projector()} if name == "vision" else {}
    return make_plan(engine, shapes.path(name), slots=1, context=512, plan=files, **config)


def picture(side, colour=(255, 0, 0)):
    file = b"P6 %d %d 255\n" % (side, side) + bytes(colour) * side**2
    url = f"data:image/x-portable-pixmap;base64,{base64.b64encode(file).decode()}"
    return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]


async def talk(supervisor, turns):
    """Sends the conversation, and extends it with the reply and a further question."""
    reply = await ask(supervisor, chat(*turns))
    turns += [content(reply), "And then?"]
    return reply


def computed(reply):
    return reply["timings"]["prompt_n"]


each_case = pytest.mark.parametrize(
    ("name", "opening", "engine_args"),
    [
        *(pytest.param(name, STORY, "", id=name) for name in shapes.SHAPES),
        pytest.param("sliding", STORY * 6, SMALL_WINDOW, id="past-the-window"),
        pytest.param("vision", picture(192), "", id="image"),
    ],
)


@each_case
async def test_a_follow_up_and_a_regenerated_reply_come_from_the_cache(
    engine, name, opening, engine_args
):
    async with running(shape_plan(engine, name, engine_args=engine_args)) as supervisor:
        turns = [opening]
        first = await talk(supervisor, turns)
        assert len(content(first).split()) == 2
        assert computed(first) > NEW_TOKENS
        assert computed(await talk(supervisor, turns)) <= NEW_TOKENS
        assert computed(await ask(supervisor, chat(*turns[:3]))) <= NEW_TOKENS


@each_case
async def test_a_conversation_is_still_cached_after_a_sleep(
    engine, name, opening, engine_args, tmp_path, monkeypatch
):
    # A narrow model can recompute faster than the disk reads, and then the store is passed over.
    slow = property(lambda _: 1.0, lambda _, __: None)
    monkeypatch.setattr(KvStoreClient, "prompt_rate", slow, raising=False)
    store = {"dir": str(tmp_path), "min_tokens": 64}
    plan = shape_plan(engine, name, engine_args=engine_args, kv_store=store, sleep_after_s=0.2)
    async with running(plan) as supervisor:
        turns = [opening]
        assert computed(await talk(supervisor, turns)) > NEW_TOKENS
        await until_state(supervisor, "asleep")
        await until(lambda: any(tmp_path.glob("*/*.ref")))
        assert computed(await talk(supervisor, turns)) <= NEW_TOKENS


async def test_a_larger_image_is_more_tokens_and_another_image_is_read_anew(engine):
    async with running(shape_plan(engine, "vision")) as supervisor:
        assert supervisor.facts.vision
        small = await talk(supervisor, [picture(64)])
        large = await talk(supervisor, [picture(192)])
        assert large["usage"]["prompt_tokens"] > small["usage"]["prompt_tokens"] + 100
        assert computed(await talk(supervisor, [picture(192, (0, 0, 255))])) > 100
