"""`drover bundle`, and what a node does with a bundle that is whole, incomplete or damaged."""

import errno
import json
import os
import shutil
import subprocess

import pytest
import yaml
from filelock import FileLock

from serve_app.cli.bundle import bundle, require_bundled
from serve_app.config.bundle import MANIFEST, BundleError
from serve_app.config.file import from_apps, load
from serve_app.engine.install.find import find_engine
from serve_app.engine.install.folder import engines_folder, install_once
from serve_app.errors import ConfigError, DroverError, EngineError, ModelError
from tests.support.gguf_files import adapter_bytes, model_bytes, projector_bytes, shard_bytes
from tests.support.installs import isolate, pack, server_script, sha256, stub_installer
from tests.support.store import files_of, put, state_of


@pytest.fixture
def site(world, tmp_path, monkeypatch):
    """Stub engines for CPUs and GPUs, local models, and a way to write a config."""
    isolate(monkeypatch, world.home)
    monkeypatch.setenv("DROVER_OFFLINE", "1")
    for name in ("debian", "conda-forge-cuda"):
        install_once(engines_folder() / name, stub_installer(name), lambda _: None)
    put(tmp_path / "src/vision", shard_bytes("v") | {"mmproj-v.gguf": projector_bytes()})
    put(tmp_path / "src", {"a\\b.gguf": model_bytes(1), "lora.gguf": adapter_bytes()})
    world.plain, world.out = str(tmp_path / "src/a\\b.gguf"), tmp_path / "out/bundle"

    def config(**models):
        path = tmp_path / "config.yaml"
        path.write_text(yaml.safe_dump(from_apps("c", "127.0.0.1", 8000, models, {}).data))
        return path

    world.config = config
    return world


def test_every_part_works_from_a_moved_bundle_without_its_sources(
    site, tmp_path, monkeypatch, capsys
):
    vision = {
        "source": f"{tmp_path}/src/vision",
        "draft": site.plain,
        "lora": f"{tmp_path}/src/lora.gguf",
    }
    config = site.config(vision=vision | {"gpus": 1}, plain={"source": site.plain})
    before = site.get(**vision)
    wanted = [(file.name, file.read_bytes()) for file in files_of(before)], before.content_id
    mask = os.umask(0o077)
    try:
        bundle(config, site.out)
    finally:
        os.umask(mask)
    printed = capsys.readouterr()
    assert printed.out == f"{site.out}\n" and "no GPU library" in printed.err
    assert list(site.out.parent.iterdir()) == [site.out]
    assert all(path.stat().st_mode & 0o004 for path in (site.out, *site.out.rglob("*")))

    moved = site.out.rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "src")
    shutil.rmtree(site.home)
    monkeypatch.setenv("DROVER_BUNDLE", str(moved))
    untouched = state_of(moved)
    require_bundled(load(config))
    after = site.get(**vision)
    assert (
        [(file.name, file.read_bytes()) for file in files_of(after)],
        after.content_id,
    ) == wanted
    assert after.mmproj and site.get(site.plain).weights == after.draft  # stored once
    assert site.get(**vision, staging=str(tmp_path / "stage")).staged
    assert find_engine().path.is_relative_to(moved / "engines/cpu")
    assert find_engine(gpu=True).path.is_relative_to(moved / "engines/gpu")
    bundle(config, moved, verify=True)
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=moved, check=True)
    assert state_of(moved) == untouched


def test_remote_sources_are_never_asked_again_and_leave_no_secret(site, hub, monkeypatch):
    monkeypatch.delenv("DROVER_OFFLINE")
    hub.publish("org/repo", {"m-Q8_0.gguf": model_bytes(2)})
    url = f"{hub.url}/org/repo/resolve/main/m-Q8_0.gguf"
    config = site.config(hub={"source": "org/repo:Q8_0"}, url={"source": f"{url}?Signature=s3cret"})
    bundle(config, site.out)
    assert "s3cret" not in (site.out / MANIFEST).read_text()
    shutil.rmtree(site.home)
    shutil.rmtree(site.cache)
    monkeypatch.setenv("DROVER_BUNDLE", str(site.out))
    asked = len(hub.requests)
    for source in ("Org/Repo:q8_0", f"{url}?Signature=renewed"):
        assert site.get(source, refresh=True).weights.read_bytes() == model_bytes(2)
    with pytest.raises(BundleError, match="org/repo:Q8_0 at revision v2"):
        site.get("org/repo:Q8_0", revision="v2")
    monkeypatch.setenv("DROVER_LLAMA_SERVER", f"{hub.url}/llama.tar.gz")
    with pytest.raises(EngineError, match="nothing is downloaded"):
        find_engine()
    assert len(hub.requests) == asked


def test_a_release_archive_is_stored_once_for_both_kinds_of_replica(site, tmp_path, monkeypatch):
    archive = tmp_path / "llama.tar.gz"
    pack(archive, {"build/bin/llama-server": server_script("77 (release)")})
    with monkeypatch.context() as exporter:
        exporter.setenv("DROVER_LLAMA_SERVER", str(archive))
        exporter.setenv("DROVER_LLAMA_SERVER_SHA256", sha256(archive))
        bundle(site.config(a={"source": site.plain}, b={"source": site.plain, "gpus": 1}), site.out)
    monkeypatch.setenv("DROVER_BUNDLE", str(site.out))
    assert find_engine().build == "77 (release)"
    assert find_engine(gpu=True).path == find_engine().path


def test_all_that_is_missing_is_named_in_one_error(site, monkeypatch):
    bundle(site.config(plain={"source": site.plain}), site.out)
    monkeypatch.setenv("DROVER_BUNDLE", str(site.out))
    next(site.out.rglob("*.gguf")).unlink()
    wider = site.config(
        plain={"source": site.plain},
        one={"source": "org/one", "lora": "org/adapter", "gpus": 1},
        two={"source": "org/two"},
    )
    with pytest.raises(BundleError) as refusal:
        require_bundled(load(wider))
    for thing in ("org/one", "org/adapter", "org/two", "engine for GPU", "b.gguf is missing"):
        assert thing in refusal.value.message
    with pytest.raises(BundleError, match="the model org/one, the adapter org/adapter"):
        site.get("org/one", lora="org/adapter")
    with pytest.raises(BundleError, match="engine for GPU"):
        find_engine(gpu=True)
    with pytest.raises(ModelError, match="is missing"):
        site.get(site.plain)


def test_verifying_finds_each_kind_of_damage(site):
    (engines_folder() / "debian/bin/alias").symlink_to("llama-server")
    config = site.config(plain={"source": site.plain})
    bundle(config, site.out)
    weights, programs = next(site.out.rglob("*.gguf")), site.out / "engines/cpu/bin"
    weights.write_bytes(weights.read_bytes()[:-4] + b"flip")
    (programs / "llama-server").chmod(0o644)
    (programs / "alias").unlink()
    put(programs, {"alias": b"", "libggml-extra.so": b""})
    with pytest.raises(BundleError) as refusal:
        bundle(config, site.out, verify=True)
    for fault in ("its SHA-256", "not executable", "no longer a link", "extra.so is not part"):
        assert fault in refusal.value.message


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2, "engines": None}, "newer Drover"),
        ({"engines": {"cpu": "../llama-server"}}, "damaged"),
        ({"platform": "linux-riscv64"}, "are for linux-riscv64"),
        (None, "is no bundle"),
    ],
)
def test_a_bundle_that_this_node_cannot_use_is_never_a_fallback(site, monkeypatch, change, message):
    bundle(site.config(plain={"source": site.plain}), site.out)
    manifest = site.out / MANIFEST
    if change:
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    else:
        manifest.unlink()
    monkeypatch.setenv("DROVER_BUNDLE", str(site.out))
    with pytest.raises(BundleError, match=message):
        find_engine()


def test_a_failed_export_leaves_nothing_and_no_folder_is_overwritten(site, tmp_path, monkeypatch):
    with pytest.raises(ModelError, match=r"(?s)/no/a\.gguf.*/no/b\.gguf"):
        bundle(site.config(a={"source": "/no/a.gguf"}, b={"source": "/no/b.gguf"}), site.out)
    config = site.config(plain={"source": site.plain})
    with pytest.raises(ConfigError, match="not an empty folder"):
        bundle(config, tmp_path / "src")

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    put(site.out.parent, {".bundle.0123abcd.partial/killed.gguf": b""})
    with FileLock(site.out.with_name(".bundle.lock")), pytest.raises(DroverError, match="another"):
        bundle(config, site.out)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(DroverError, match="No space left"):
        bundle(config, site.out)
    assert list(site.out.parent.iterdir()) == []


@pytest.mark.parametrize(
    ("value", "named"),
    [("{}/chat.jinja", True), ("{}/absent", True), ("chatml", False), ("{{ a }}</s>", False)],
)
def test_files_that_a_bundle_does_not_hold_are_named(site, tmp_path, capsys, value, named):
    template = value.replace("{}", str(put(tmp_path, {"chat.jinja": b"{{ messages }}"})))
    bundle(site.config(plain={"source": site.plain, "chat_template": template}), site.out)
    assert (f"{template} is not bundled" in capsys.readouterr().err) == named
