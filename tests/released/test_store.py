"""Models, engines and bundles that the first release stored are used as they are."""

import hashlib
import json
import shutil

import pytest
import yaml

from tests.released import internals
from tests.released.machine import HERE, V1, drover, files_in
from tests.released.origins import online

# Each has a model's `args`, and the path of the weights that the first release gave it.
STORED, STAGED, BUNDLED = (
    json.loads((V1 / f"{name}.json").read_text()) for name in ("stored", "staged", "bundled")
)
SMALL = {"source": f"{HERE}/sources/small.gguf"}
ENGINES = "home/engines/linux-x86_64"


def stored_files(v1):
    return files_in(v1 / "home/models", v1 / ENGINES, v1 / "hub", v1 / "staging", v1 / "bundle")


def pull(v1, args, *options):
    revision = ["--revision", args["revision"]] if "revision" in args else []
    return drover("pull", args["source"], *revision, *options).strip().removeprefix(f"{v1}/")


@pytest.mark.parametrize("case", STORED)
def test_a_stored_model_is_found_offline(v1, case):
    before = stored_files(v1)
    assert pull(v1, STORED[case]["args"]) == STORED[case]["weights"]
    assert stored_files(v1) == before


@pytest.mark.parametrize("case", [case for case in STORED if not case.startswith("s3")])
def test_a_stored_model_is_still_current_when_its_origin_is_asked(v1, case, monkeypatch):
    before = stored_files(v1)
    with online(v1, monkeypatch) as (hub, _):
        assert pull(v1, STORED[case]["args"], "--refresh") == STORED[case]["weights"]
    assert hub.downloads.total() == 0
    assert stored_files(v1) == before


def test_a_conversion_outlives_the_files_that_it_was_made_from(v1):
    shutil.rmtree(v1 / "hub")
    assert pull(v1, STORED["hub-converted"]["args"]) == STORED["hub-converted"]["weights"]


def test_a_url_that_is_signed_anew_finds_its_download(v1):
    case = STORED["url-signed"]
    source = case["args"]["source"].replace("Signature=first", "Signature=second")
    assert source != case["args"]["source"]
    assert pull(v1, {"source": source}) == case["weights"]


def test_a_branch_is_not_taken_for_main_by_its_recorded_listing(v1):
    shutil.rmtree(v1 / "hub/models--Acme--Chat/refs")
    shutil.rmtree((v1 / STORED["hub-gguf"]["weights"]).parent)
    drover("pull", "Acme/Chat:Q8_0", status=1)


@pytest.mark.parametrize("origin", ["present", "gone"])
@pytest.mark.parametrize("case", STAGED)
def test_a_staged_model_is_not_copied_again(v1, case, origin):
    if origin == "gone":
        for folder in ("sources", "hub", "home/models"):
            shutil.rmtree(v1 / folder)
    before = stored_files(v1)
    _, weights = internals.replica_files(STAGED[case]["args"])
    assert weights == v1 / STAGED[case]["weights"]
    assert stored_files(v1) == before


def test_the_store_lists_every_entry_and_prunes_them_when_asked(v1):
    entries = [path.parent for path in v1.rglob("drover-model.json")]
    kinds = [{"staging": "staged"}.get(entry.parent.name, entry.parent.name) for entry in entries]
    config = yaml.safe_load((v1 / "bundle.yaml").read_text())
    config["applications"][1]["args"]["staging"] = {"dir": str(v1 / "staging")}
    (v1 / "staged.yaml").write_text(yaml.safe_dump(config))

    listed = drover("store", "list", "staged.yaml").split()
    for kind in ("converted", "downloaded", "staged"):
        assert listed.count(kind) == kinds.count(kind) > 0
    drover("store", "prune", "staged.yaml", "--unused-days", "0")
    assert not any(entry.exists() for entry in entries)


def test_tensors_that_a_node_was_sent_are_kept(v1):
    sent = sorted(v1.glob("home/tensors/*/rpc/*"))
    assert sent
    assert internals.kept_tensors({"source": f"{HERE}/sources/chat.gguf"}, "192.0.2.1") == sent


def test_the_recorded_default_engine_wins_over_one_that_is_preferred(v1):
    before = stored_files(v1)
    assert internals.replica_files(SMALL)[0] == v1 / ENGINES / "conda-forge/bin/llama-server"
    assert stored_files(v1) == before


def test_the_debian_engine_is_not_installed_again(v1):
    (v1 / ENGINES / "default.json").unlink()
    assert internals.replica_files(SMALL)[0] == v1 / ENGINES / "debian/bin/llama-server"


def test_the_gpu_engine_is_not_installed_again(v1):
    engine, _ = internals.replica_files(SMALL | {"gpus": 1})
    assert engine == v1 / ENGINES / "conda-forge-cuda/bin/llama-server"


@pytest.mark.parametrize("named", ["sources/llama.zip", "http://models.invalid/llama.zip"])
def test_an_archive_is_not_unpacked_again(v1, named, monkeypatch):
    monkeypatch.setenv("DROVER_LLAMA_SERVER", named)
    if "://" in named:
        sha256 = hashlib.sha256((v1 / "sources/llama.zip").read_bytes()).hexdigest()
        monkeypatch.setenv("DROVER_LLAMA_SERVER_SHA256", sha256)
    (unpacked,) = (v1 / ENGINES).glob("archive-*/llama/llama-server")
    before = stored_files(v1)
    assert internals.replica_files(SMALL)[0] == unpacked
    assert stored_files(v1) == before


@pytest.fixture
def only_a_bundle(v1, monkeypatch):
    for folder in ("sources", "hub", "home"):
        shutil.rmtree(v1 / folder)
    monkeypatch.setenv("DROVER_BUNDLE", str(v1 / "bundle"))


def test_a_bundle_verifies_until_it_is_damaged(v1, only_a_bundle):
    assert drover("bundle", "bundle.yaml", "bundle", "--verify") == f"{v1}/bundle\n"
    weights = v1 / BUNDLED["url"]["weights"]
    weights.write_bytes(weights.read_bytes()[::-1])
    drover("bundle", "bundle.yaml", "bundle", "--verify", status=1)


@pytest.mark.parametrize("case", BUNDLED)
def test_a_bundle_gives_a_replica_its_engine_and_model(v1, only_a_bundle, case):
    before = stored_files(v1)
    engine, weights = internals.replica_files(BUNDLED[case]["args"])
    assert (engine, weights) == (v1 / BUNDLED[case]["engine"], v1 / BUNDLED[case]["weights"])
    assert stored_files(v1) == before
