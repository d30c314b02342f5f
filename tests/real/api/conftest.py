from pathlib import Path

import pytest

from tests.support.local_api import EngineBackend, serving

# The model has no fill-in-the-middle tokens of its own, so three unused ones stand in.
FIM = ",".join(
    f"tokenizer.ggml.fim_{part}_token_id=int:{token}"
    for part, token in (("pre", 11), ("suf", 12), ("mid", 13))
)


@pytest.fixture(scope="package")
def backend(each_engine, chat_gguf, embed_gguf, rerank_gguf):
    backend = EngineBackend(each_engine)
    try:
        backend.add("chat", chat_gguf, slots=2, aliases=["gpt-4o-mini"], default_max_tokens=6)
        backend.add(
            "tools",
            chat_gguf,
            slots=2,
            chat_template=str(Path(__file__).with_name("tools.jinja")),
            engine_args=["--override-kv", FIM],
        )
        backend.add("embed", embed_gguf, "embed")
        backend.add("rerank", rerank_gguf, "rerank")
        yield backend
    finally:
        backend.close()


@pytest.fixture(scope="package")
def api(backend):
    with serving(backend, model="chat") as api:
        yield api


@pytest.fixture(scope="package")
def no_thinking(api):
    """A `logit_bias`. Once in a <think> block, this model never finds the way out."""
    starts = ("<", " <", "\n")
    return {str(api.post("/tokenize", content=s).json()["tokens"][0]): -100 for s in starts}
