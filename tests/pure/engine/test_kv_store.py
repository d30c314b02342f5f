from dataclasses import replace

from serve_app.engine.build.binary import Binary
from serve_app.engine.prompt_cache.kv_store import fingerprint
from tests.support.engines import make_plan


def test_entries_are_keyed_by_content_build_and_cache_settings(tmp_path):
    binary = Binary(tmp_path, "test", "1", {}, "")
    (tmp_path / "lora").write_text("adapter")
    base = fingerprint(make_plan(binary))
    assert base == fingerprint(make_plan(binary, "/elsewhere", engine_args="-t 8", cpus=8))
    others = [
        make_plan(binary, plan={"content_id": "other"}),
        make_plan(binary, plan={"loras": (tmp_path / "lora",)}),
        make_plan(replace(binary, build="2")),
        make_plan(binary, engine_args="-ctk q8_0"),
        make_plan(binary, slots=2),
    ]
    assert len({base, *map(fingerprint, others)}) == len(others) + 1
