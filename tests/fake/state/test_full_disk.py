"""Uploads, batches, installs and commands, with the temporary folder on a disk that fills up."""

import json
import os
import subprocess
import tempfile

import pytest

from serve_app.cli.server_record import announced, records
from serve_app.config.model import ModelConfig
from serve_app.config.temp_folder import usual_temp_folder
from serve_app.engine.hardware import pinning
from serve_app.engine.install import archive, debian
from serve_app.engine.install.folder import work_folder
from serve_app.errors import EngineError, ModelError
from serve_app.store.preview import task_of
from tests.support.api_clients import error_of
from tests.support.batches import Batches, outcome, prompts
from tests.support.commands import drover
from tests.support.gguf_files import model_bytes
from tests.support.hub import LoopbackServer
from tests.support.installs import isolate, pack
from tests.support.small_disk import temp_disk
from tests.support.waiting import until

__all__ = ["temp_disk"]
WEIGHTS = model_bytes()


@pytest.fixture
def api(start, tmp_path):
    return start(state_dir=str(tmp_path / "state"))


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with LoopbackServer() as server:
        server.answer = lambda _: (200, {}, WEIGHTS)
        yield server


@pytest.mark.parametrize("leaving", [0, 2**21, 2**21 + 8192])
def test_an_upload_names_the_folder_and_works_again(api, temp_disk, leaving):
    def upload():
        files = {"file": bytes(2**21 + 8200)}
        return api.http.post("/v1/files", files=files, data={"purpose": "batch"})

    temp_disk.fill(leaving)
    assert f"{temp_disk.path} failed: No space" in error_of(upload(), 503)["message"]
    assert api.http.post("/v1/completions", json={"model": "m", "prompt": "Hi"}).is_success
    temp_disk.free()
    assert upload().status_code == 200


def test_a_stored_batch_waits_for_room(api, temp_disk, caplog):
    sdk, line = api.openai, json.dumps({"prompt": "Hi", "model": "m"}).encode()
    file = sdk.files.create(file=("in.jsonl", line), purpose="batch")
    temp_disk.fill()
    ask = {"endpoint": "/v1/completions", "completion_window": "24h"}
    batch = sdk.batches.create(input_file_id=file.id, **ask)
    until(lambda: f"put aside: {temp_disk.named}" in caplog.text, what=lambda: caplog.text)
    temp_disk.free()
    done, results, _ = outcome(sdk, batch)
    assert (done.status, len(results)) == ("completed", 1)


@pytest.mark.parametrize("piped", [False, True], ids=["index", "pipe"])
def test_the_batch_command_names_the_folder(api, temp_disk, tmp_path, piped):
    batch = Batches(tmp_path, api.url)
    batch.write(*prompts(40_000))
    text = batch.source.read_text()
    batch.source = "/dev/stdin" if piped else batch.source
    temp_disk.fill(leaving=8192)
    with batch.spawn(stdin=subprocess.PIPE, env={"DROVER_API_KEY": "ann"}) as process:
        said = process.communicate(text if piped else "")[0]
    assert temp_disk.named in said and "Traceback" not in said
    assert process.returncode == 1


@pytest.mark.parametrize("how", ["bytes", "inodes", "every folder"])
def test_a_preview_names_the_folder(temp_disk, web, monkeypatch, tmp_path, how):
    monkeypatch.setenv("DROVER_HOME", str(tmp_path))
    config = ModelConfig(source=f"{web.url}/m.gguf")
    temp_disk.fill(inodes=how == "inodes")
    if how == "every folder":
        monkeypatch.setattr(tempfile, "tempdir", None)
        monkeypatch.setattr(tempfile, "_candidate_tempdir_list", lambda: [str(temp_disk.path)])
    with pytest.raises(ModelError, match=f"{temp_disk.path}.*TMPDIR"):
        task_of(config)
    temp_disk.free()
    assert task_of(config) == "generate"


def test_an_install_blames_the_disk_and_not_its_source(temp_disk, web, tmp_path, monkeypatch):
    def damaged_mirror(work):
        raise EngineError("the index is not signed")

    isolate(monkeypatch, tmp_path)
    monkeypatch.setattr(debian, "is_debian", lambda: True)
    monkeypatch.setattr(debian, "_open_mirror", damaged_mirror)
    packed = pack(tmp_path / "engine.zip", {"llama-server": "x"})
    temp_disk.fill()
    with pytest.raises(EngineError, match=temp_disk.named):
        debian.install(tmp_path, tmp_path, lambda _: None)
    for step in (
        lambda work: archive.download(web.url, work / "archive", "DROVER_LLAMA_SERVER"),
        lambda work: archive.unpack(packed, work, packed),
    ):
        with (
            pytest.raises(EngineError, match=f"in {temp_disk.path}/engine: .*check the space"),
            work_folder(temp_disk.path / "engine") as work,
        ):
            step(work)


def test_cores_that_cannot_be_claimed_leave_the_engine_unpinned(temp_disk, monkeypatch):
    monkeypatch.setattr(pinning, "_why_not_pin", lambda *_: None)
    temp_disk.fill(inodes=True)
    grant = pinning.claim_cpus(1, 1, temp_disk.path / "cores")
    assert (grant.threads, grant.cores) == (1, None) and str(temp_disk.path) in grant.reason


def test_commands_find_a_server_on_a_full_disk(temp_disk, monkeypatch):
    monkeypatch.setattr("serve_app.cli.server_record.usual_temp_folder", usual_temp_folder)
    with announced():
        temp_disk.fill()
        monkeypatch.setattr(tempfile, "tempdir", None)  # As in a new process.
        assert [record.pid for record in records()] == [os.getpid()]


def test_run_starts_no_server_that_it_could_not_find(temp_disk, monkeypatch, state_home):
    state_home.mkdir()
    monkeypatch.setattr("serve_app.cli.run.add_source", lambda *_: "m")
    monkeypatch.setattr("serve_app.cli.run.start_logged", pytest.fail)
    temp_disk.fill()
    assert f"{temp_disk.path} is full" in drover("run", "m", stdin=b"Hi", status=1).err
