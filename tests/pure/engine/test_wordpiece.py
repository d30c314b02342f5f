import pytest

from serve_app.engine.options.wordpiece import applies, rewritten
from tests.support.engines import make_plan


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/embeddings", b'{"input": ["Plain [MASK] text,\\n\\tas usual", [1, 2]]}'),
        ("/v1/embeddings", b'{"input": "caf\xc3\xa9'),
        ("/v1/embeddings", b'["caf\xc3\xa9"]'),
        ("/detokenize", b'{"content": "caf\xc3\xa9"}'),
    ],
)
async def test_ascii_and_what_is_not_text_pass_untouched(path, body):
    assert await rewritten(path, body) is body


async def test_only_the_texts_change():
    body = '{"query":"Café","documents":["\\u00e9",3],"model":"é"}'.encode()
    wanted = '{"query":"Cafe","documents":["e",3],"model":"é"}'.encode()
    assert await rewritten("/v1/rerank", body) == wanted


def test_an_override_of_the_normaliser_is_respected():
    known = {"uncased_wordpiece": True}
    args = "--override-kv tokenizer.ggml.normalizer.lowercase=bool:false"
    assert applies(make_plan(None, plan=known))
    assert not applies(make_plan(None, plan=known, engine_args=args))
