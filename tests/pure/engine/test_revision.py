import pytest

from serve_app.engine.options.revision import revision
from tests.support.engines import make_plan


def of(template="{{ messages }}", weights="/models/m.gguf", **config):
    return revision(make_plan(None, weights, **config), template)


@pytest.mark.parametrize(
    "change",
    [
        {"slots": 7},
        {"context": 256},
        {"weights": "/another/node/m.gguf"},
        {"plan": {"threads": 8}},
        {"engine_args": "-b 64 --cache-type-k q8_0 --temp 0.1"},
    ],
)
def test_what_leaves_the_model_as_it_is_keeps_the_revision(change):
    assert of(**change) == of()


@pytest.mark.parametrize(
    "change",
    [
        {"template": "{{ messages | trim }}"},
        {"plan": {"content_id": "other"}},
        {"engine_args": "--lora-scaled a.gguf:0.5"},
        {"engine_args": "--control-vector happy.gguf"},
        {"engine_args": "--override-kv tokenizer.ggml.add_bos_token=bool:false"},
        {"engine_args": ["--chat-template-kwargs", '{"enable_thinking": false}']},
        {"engine_args": "--reasoning-format none"},
        {"engine_args": "--no-jinja"},
    ],
)
def test_other_weights_or_another_template_change_it(change):
    assert of(**change) != of()


def test_the_spelling_of_a_flag_does_not_matter():
    assert of(engine_args="--reasoning_format=none") == of(engine_args="--reasoning-format none")


def test_weights_with_no_digest_are_told_apart_by_their_path():
    unknown = {"plan": {"content_id": ""}}
    assert of(**unknown) == of(**unknown) != of(weights="/models/n.gguf", **unknown)
