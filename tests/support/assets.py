"""The engines and models that the tests use. Run as a module, it gets them all."""

import os
from functools import cache, partial
from unittest import mock

from serve_app.config.model import ModelConfig
from tests.support import lavapipe

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
LARGER_CHAT = "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_0"
"""Only benchmarks use it, so it is fetched on their first run."""
EMBED = "sentence-transformers/all-MiniLM-L6-v2"
RERANK = "cross-encoder/ms-marco-MiniLM-L6-v2"
ONNX_REFERENCE = "Xenova/all-MiniLM-L6-v2"
BUILDS = ("default", "conda-forge")


@cache
def binary(build="default"):
    from serve_app.engine.install.find import find_engine
    from tests.support.installs import managed_engine

    return find_engine() if build == "default" else managed_engine(build)


@cache
def gpu_binary():
    """The Vulkan build, which sees a GPU only under `lavapipe.environment()`."""
    from serve_app.engine.install.find import find_engine

    with mock.patch.dict(os.environ, lavapipe.environment()):
        return find_engine(gpu=True)


@cache
def gguf(source):
    from serve_app.engine.install.quantize import quantize
    from serve_app.store.prepare import prepare

    return prepare(ModelConfig(source=source), quantize=partial(quantize, binary())).weights


def hub_file(repo, name):
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    return try_to_load_from_cache(repo, name) or hf_hub_download(repo, name)


def onnx_reference():
    return hub_file(ONNX_REFERENCE, "onnx/model.onnx")


def main():
    from tests.support import shapes

    for build in BUILDS:
        print(binary(build).path)
    for source in (CHAT, EMBED, RERANK):
        print(gguf(source))
    print(onnx_reference())
    for name in shapes.SHAPES:
        print(shapes.path(name))
    print(shapes.lora())
    print(gpu_binary().path)


if __name__ == "__main__":
    main()
