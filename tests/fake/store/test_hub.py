import errno
import logging
import os
import shutil

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir

from serve_app.errors import ConfigError, ModelError
from tests.support.gguf_files import adapter_bytes, model_bytes, projector_bytes, shard_bytes
from tests.support.store import Pins, files_of, path_from, put, state_of

REPO, FILE = "Org/Repo", "m-Q8_0.gguf"
OLD, NEW = model_bytes(1), model_bytes(2)


def snapshot(world, commit, files, ref=None, age=0):
    """A cache as RunPod fills it: a lower-case folder, and links into blobs."""
    repo = world.cache / "models--org--repo"
    folder = repo / "snapshots" / (commit * 40)
    for name, data in files.items():
        blob = f"blobs/{commit}{name.replace('/', '')}.blob"
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(put(repo, {blob: data}) / blob)
    os.utime(folder, (1e9 - age, 1e9 - age))
    if ref:
        put(repo, {f"refs/{ref}": commit.encode() * 40 + b"\n"})
    return folder


def test_only_the_needed_files_are_downloaded(world, hub):
    needed = shard_bytes("Q4_K_M/m-Q4_K_M") | {"mmproj-F16.gguf": projector_bytes()}
    spare = {FILE: OLD, "mmproj-F32.gguf": projector_bytes(1), "README.md": b"hello"}
    commit = hub.publish(REPO, needed | spare)
    model = world.get(REPO)
    assert +hub.downloads == {f"{REPO}/{name}": 1 for name in needed}
    assert [file.read_bytes() for file in files_of(model)] == list(needed.values())
    assert model.weights.is_symlink()
    assert model.weights.match(f"{commit}/Q4_K_M/m-Q4_K_M-00001-of-00003.gguf")
    assert world.said("chose Q4_K_M/")


def test_the_cache_is_shared_with_huggingface_hub_both_ways(world, hub):
    hub.publish(REPO, {FILE: OLD, "m-Q4_0.gguf": NEW})
    theirs = hf_hub_download(REPO, FILE, cache_dir=world.cache, endpoint=hub.url)
    hub.requests.clear()
    assert str(world.get(f"{REPO}:Q8_0").weights) == theirs
    assert not hub.requests
    ours = str(world.get(f"{REPO}:Q4_0").weights)
    assert (
        hf_hub_download(REPO, "m-Q4_0.gguf", cache_dir=world.cache, local_files_only=True) == ours
    )
    scan = scan_cache_dir(world.cache)
    assert (scan.warnings, scan.size_on_disk) == ([], len(OLD + NEW))


def test_a_hit_makes_no_call_writes_nothing_and_imports_nothing_heavy(world, hub):
    hub.publish(REPO, {FILE: OLD})
    first = world.get(REPO)
    hub.requests.clear()
    before = state_of(world.cache.parent)
    child = world.spawn(REPO, before="import fcntl; del fcntl.flock")
    assert path_from(child) == first.weights
    child.stdin.close()
    assert not {"numpy", "gguf", "huggingface_hub", "fsspec"} & set(child.stdout.read().split())
    assert not hub.requests
    assert state_of(world.cache.parent) == before


def test_what_happens_to_be_cached_does_not_change_the_default_quant(world, hub):
    hub.publish(REPO, {FILE: OLD, "m-Q4_K_M.gguf": NEW})
    world.get(f"{REPO}:Q8_0")
    assert world.get(REPO).weights.name == "m-Q4_K_M.gguf"


def test_a_runpod_cache_is_found_and_a_projector_is_not_the_model(world, hub):
    folder = snapshot(world, "a", {f"sub/{FILE}": OLD, "sub/mmproj-Q8_0.gguf": projector_bytes()})
    for source in (REPO, f"{REPO}:q8_0", f"{REPO}/sub", f"{REPO}/sub/{FILE}"):
        assert files_of(world.get(source)) == (
            folder / "sub" / FILE,
            folder / "sub/mmproj-Q8_0.gguf",
        )
    assert not hub.requests


def test_the_order_of_snapshots(world, hub):
    shards = shard_bytes("m")
    (first, data), *rest = shards.items()
    oldest = snapshot(world, "a", shards, ref="main", age=9)
    newest_whole = snapshot(world, "b", shards, age=5)
    tagged = snapshot(world, "c", shards, ref="v1", age=7)
    snapshot(world, "d", {first: data}, age=3)
    snapshot(world, "e", dict(rest), age=2)
    snapshot(world, "f", shards | {first: data[:-1]}, age=1)

    def folders(**keys):
        return {file.parent for file in files_of(world.get(REPO, **keys))}

    assert folders() == {oldest}
    assert folders(revision="v1") == folders(revision="c" * 40) == {tagged}
    assert folders(revision="c" * 7) == {tagged}
    (oldest / first).unlink()
    assert folders() == {newest_whole}
    assert not hub.requests
    hub.stop()
    with pytest.raises(ModelError, match=r"lacks m-00002-of-00003\.gguf"):
        folders(revision="d" * 40)
    with pytest.raises(ModelError, match=r"m-00001-of-00003\.gguf is cut off"):
        folders(revision="f" * 40)
    with pytest.raises(ModelError, match="cannot get"):
        folders(revision="v2")


def test_another_branch_is_not_mistaken_for_main(world, hub):
    hub.publish(REPO, {FILE: OLD})
    hub.publish(REPO, {FILE: NEW}, branch="refs/pr/1")
    assert world.get(REPO, revision="refs/pr/1").weights.read_bytes() == NEW
    assert world.get(REPO).weights.read_bytes() == OLD


def test_a_revision_that_turns_out_to_be_cached_is_asked_for_once(world, hub):
    commit = hub.publish(REPO, {FILE: OLD})
    path = world.get(REPO, revision=commit).weights
    assert world.get(REPO).weights == path
    hub.stop()
    assert world.get(REPO).weights == path
    assert hub.downloads.total() == 1


def test_only_pull_moves_main_and_it_keeps_unchanged_files(world, hub):
    projector = {"mmproj.gguf": projector_bytes()}
    hub.publish(REPO, {FILE: OLD, "m-Q4_0.gguf": OLD, **projector})
    world.get(f"{REPO}:Q8_0")
    hub.publish(REPO, {FILE: NEW, "m-Q4_0.gguf": NEW, **projector})
    assert world.get(f"{REPO}:Q8_0").weights.read_bytes() == OLD
    assert world.get(f"{REPO}:Q4_0").weights.read_bytes() == OLD
    assert world.get(f"{REPO}:Q8_0", refresh=True).weights.read_bytes() == NEW
    assert world.get(f"{REPO}:Q8_0").weights.read_bytes() == NEW
    assert hub.downloads[f"{REPO}/mmproj.gguf"] == 1


def test_a_file_newer_than_the_cached_commit_or_a_squashed_history(world, hub):
    old = hub.publish(REPO, {FILE: OLD, "m-F16.gguf": model_bytes(3)})
    world.get(REPO)
    hub.publish(REPO, {FILE: NEW, "m-Q4_0.gguf": NEW, "m-F16.gguf": model_bytes(4)})
    del hub.commits[REPO][old]
    assert world.get(f"{REPO}:F16").weights.read_bytes() == model_bytes(4)
    assert world.get(f"{REPO}:Q4_0").weights.read_bytes() == NEW
    assert world.get(f"{REPO}:Q8_0").weights.read_bytes() == OLD


def test_replicas_of_one_config_keep_the_first_commit(world, hub, tmp_path, monkeypatch):
    pins, commit = Pins(), hub.publish(REPO, {FILE: OLD})
    world.get(REPO, pins=pins)
    hub.publish(REPO, {FILE: NEW})
    world.get(REPO, refresh=True)
    assert world.get(REPO, pins=pins).weights.read_bytes() == OLD
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "another node"))
    assert world.get(REPO, pins=pins).weights.read_bytes() == OLD
    assert list(pins.values()) == [commit]


def test_the_loser_of_a_claim_follows_the_winner(world, hub):
    class Late(Pins):
        def get(self, key):
            return None

    pins = Late({"org/repo@main": hub.publish(REPO, {FILE: OLD})})
    hub.publish(REPO, {FILE: NEW})
    assert world.get(REPO, pins=pins).weights.read_bytes() == OLD
    assert hub.downloads.total() == 1


def test_a_repository_that_is_mended_recovers(world, hub):
    pins = Pins()
    hub.publish(REPO, {"m-Q4_0.gguf": OLD})
    for source in (f"{REPO}:Q8_0", f"{REPO}/{FILE}"):
        with pytest.raises(ModelError, match=r"choices are: m-Q4_0\.gguf"):
            world.get(source, pins=pins)
    hub.publish(REPO, {FILE: NEW})
    assert world.get(f"{REPO}:Q8_0", pins=pins).weights.read_bytes() == NEW


def test_projector_draft_and_adapters_take_the_same_forms(world, hub, tmp_path):
    hub.publish(REPO, {FILE: NEW})
    hub.publish(REPO, {FILE: OLD, "m-Q2_K.gguf": model_bytes(3)}, branch="v1")
    hub.publish("org/more", {"mmproj.gguf": projector_bytes(), "style.gguf": adapter_bytes(1)})
    local = put(tmp_path, {"l.gguf": adapter_bytes(2)}) / "l.gguf"
    extras = {"mmproj": "org/more", "draft": f"{REPO}:Q2_K", "lora": ["org/more", str(local)]}
    model = world.get(REPO, revision="v1", **extras)
    assert model.mmproj.read_bytes() == projector_bytes()
    assert model.draft.read_bytes() == model_bytes(3)
    assert [lora.read_bytes() for lora in model.loras] == [adapter_bytes(1), adapter_bytes(2)]
    hub.publish("org/peft", {"adapter_config.json": b"{}", "adapter_model.safetensors": b""})
    with pytest.raises(ConfigError, match="convert_lora_to_gguf"):
        world.get(REPO, lora="org/peft")


def test_a_short_file_in_the_cache_is_mended(world, hub):
    hub.publish(REPO, {FILE: OLD})
    os.truncate(world.get(REPO).weights, 1000)
    assert world.get(REPO).weights.read_bytes() == OLD


def test_a_file_that_is_bad_on_the_hub_is_not_downloaded_at_every_try(world, hub):
    hub.publish(REPO, {FILE: OLD[:-1]})
    for _ in range(2):
        with pytest.raises(ModelError, match="cut off"):
            world.get(REPO)
    assert hub.downloads.total() == 1


def test_wrong_bytes_never_enter_the_cache(world, hub):
    commit = hub.publish(REPO, {FILE: OLD})
    etag = hub.commits[REPO][commit][FILE]
    hub.blobs[etag] = NEW
    with pytest.raises(ModelError, match="wrong checksum"):
        world.get(REPO)
    hub.blobs[etag] = OLD
    assert world.get(REPO).weights.read_bytes() == OLD


def test_missing_and_gated_repositories_and_the_token(world, hub, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(ModelError, match="was not found on the Hub"):
        world.get(REPO)
    hub.publish(REPO, {FILE: OLD})
    with pytest.raises(ModelError, match="has no revision v9"):
        world.get(REPO, revision="v9")
    hub.gated[REPO] = "hf_SECRET1"
    with pytest.raises(ModelError, match=r"is gated.* set HF_TOKEN"):
        world.get(REPO)
    said = ""
    for token in ("hf_SECRET2", "hf_SECRET\f2", "hf_SECRET’"):
        monkeypatch.setenv("HF_TOKEN", token)
        with pytest.raises(ModelError, match="HF_TOKEN") as caught:
            world.get(REPO)
        said += str(caught.getrepr(style="native"))
    monkeypatch.setenv("HF_TOKEN", "hf_SECRET1")
    assert world.get(REPO).weights.read_bytes() == OLD
    assert "SECRET" not in said + caplog.text + str(world.notes)


def test_transient_failures_are_retried(world, hub):
    hub.publish(REPO, {FILE: OLD})
    hub.failures, hub.cuts = [(503, {}), (429, {"Retry-After": 0}), (500, {})], 1
    assert world.get(REPO).weights.read_bytes() == OLD
    assert (hub.failures, hub.cuts) == ([], 0)


@pytest.mark.parametrize("headers", [{"Retry-After": 240}, {"RateLimit": '"api";r=0;t=240'}])
def test_a_long_rate_limit_is_reported_at_once(world, hub, headers):
    hub.failures = [(429, headers)]
    with pytest.raises(ModelError, match=r"rate limit.*240 s.*HF_TOKEN") as caught:
        world.get(REPO)
    assert (caught.value.retry_after_s, len(hub.requests)) == (240, 1)


def test_a_full_disk_is_named_before_and_during_a_download(world, hub, monkeypatch):
    hub.publish(REPO, {FILE: OLD})
    with monkeypatch.context() as patch:
        usage = shutil.disk_usage("/")._replace(free=1024)
        patch.setattr(shutil, "disk_usage", lambda _: usage)
        with pytest.raises(ModelError, match=r"is full.*needs 48\.\d KiB and 1\.0 KiB is free"):
            world.get(REPO)
    assert not hub.downloads.total()

    def fill(url, file, **_):
        file.write(OLD[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("huggingface_hub.file_download.http_get", fill)
        with pytest.raises(ModelError, match=r"is full.*HF_HUB_CACHE"):
            world.get(REPO)
    assert not list(world.cache.rglob("*.lease"))
    assert world.get(REPO).weights.read_bytes() == OLD


@pytest.mark.parametrize("switch", ["DROVER_OFFLINE", "HF_HUB_OFFLINE"])
def test_offline_uses_a_copied_cache_and_names_what_is_missing(world, hub, monkeypatch, switch):
    hub.publish(REPO, {FILE: OLD, "m-Q4_0.gguf": NEW})
    world.get(f"{REPO}:Q8_0")
    monkeypatch.setenv("HF_HUB_CACHE", str(world.cache.rename(world.cache.with_name("export"))))
    monkeypatch.setenv(switch, "1")
    hub.requests.clear()
    assert world.get(f"{REPO}:Q8_0", refresh=True).weights.read_bytes() == OLD
    missing = {f"{REPO}:Q4_0": "m-Q4_0.gguf", "org/other": "org/other", f"{hub.url}/m": hub.url}
    for source, named in missing.items():
        with pytest.raises(ModelError, match=f"{named}.* is missing from .*{switch}"):
            world.get(source)
    assert not hub.requests


def test_progress_bars_show_only_when_asked(world, hub, capfd):
    hub.publish(REPO, {FILE: OLD, "m-Q4_0.gguf": NEW})
    world.get(f"{REPO}:Q4_0")
    assert capfd.readouterr() == ("", "")
    world.get(f"{REPO}:Q8_0", progress=True)
    out, err = capfd.readouterr()
    assert not out
    assert f"{FILE}: 100%" in err
