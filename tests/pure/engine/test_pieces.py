import random

import pytest

from serve_app.engine.calls import json_object
from serve_app.engine.scheduling.pieces import can_cut
from serve_app.engine.scheduling.policy import SMALLEST_PIECE, piece_end, piece_size
from serve_app.engine.scheduling.seen_text import SeenText, texts_of
from tests.support.engines import chat, make_plan, post

CUT = {"streamed": True, "rereads": True}


def test_a_piece_starts_small_and_grows_to_what_is_read_in_under_a_second():
    sizes = [0]
    for _ in range(4):
        sizes.append(piece_size(0.002, sizes[-1]))
    assert sizes[1:] == [72, 144, 288, 325]
    assert piece_size(0.5, 325) == SMALLEST_PIECE


def test_no_part_of_a_prompt_is_tiny_or_far_above_the_size():
    rng = random.Random(1)
    for _ in range(500):
        size, total, at = rng.randint(SMALLEST_PIECE, 400), rng.randint(SMALLEST_PIECE, 3000), 0
        while end := piece_end(at, size, total):
            assert SMALLEST_PIECE <= end - at <= size
            at = end
        assert SMALLEST_PIECE <= total - at <= max(size, 2 * SMALLEST_PIECE)


def test_new_text_begins_after_all_that_another_call_has_had():
    seen, document = SeenText(0), "".join(f"{n} " for n in range(1000))
    seen.remember(["Be brief.", document + "Why?"], 1)
    asked = ["Be brief.", document + "How?" + "x" * 500]
    text, end = seen.first_new(asked, 2)
    assert text == asked[1] and len(document) < end <= len(document) + 128
    assert seen.first_new(["Be brief.", document[:1280]], 2) is None
    assert seen.first_new(["Be long.", document], 2) == ("Be long.", 8)

    seen.remember(asked, 2)
    assert seen.first_new(asked, 2) == (text, end), "its own text does not count"
    seen.remember(asked, 3)
    assert seen.first_new(asked, 2) is None


def test_a_conversation_that_goes_on_is_never_forgotten():
    seen = SeenText(0)
    for call in range(1, 40):
        seen.remember(["The task."], 2 * call)
        seen.remember([f"{call} " * 100_000], 2 * call + 1)
    assert seen.first_new(["The task."], 100) is None
    assert seen.first_new(["1 " * 100_000], 100)


def test_the_assistant_s_text_is_never_taken_to_be_new():
    call = chat("Hi ", "Hello", [{"type": "text", "text": "More"}], system="Be brief.")
    assert texts_of(json_object(call.body)) == ["Be brief.", "Hi", "More"]


@pytest.mark.parametrize(
    ("call", "config", "cuts"),
    [
        (chat("a", call=CUT), {}, True),
        (post("/completion", {"prompt": "a"}, **CUT), {}, True),
        (post("/infill", {"prompt": "a"}, **CUT), {}, False),
        (chat([{"type": "image_url"}], call=CUT), {}, False),
        (chat("a", call={"streamed": True}), {}, False),
        (chat("a", call=CUT, lora=[{"id": 0}]), {}, False),
        (chat("a", call=CUT), {"engine_args": "--cache-reuse 256"}, False),
        (chat("a", call=CUT), {"profile": "throughput"}, False),
    ],
)
def test_which_prompts_can_be_cut(call, config, cuts):
    request = json_object(call.body) | {"return_progress": True}
    assert can_cut(make_plan(None, **config), call, request) == cuts
