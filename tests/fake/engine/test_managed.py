"""Which managed build a machine gets, against stand-ins for its GPUs and for every source."""

import json
import platform
import shutil
import sys
import time

import pytest

from serve_app.cli.packing import pack
from serve_app.engine.build import config_ini
from serve_app.engine.hardware import gpus
from serve_app.engine.install import choice, debian
from serve_app.engine.install.estimator import estimator
from serve_app.engine.install.find import find_engine
from serve_app.engine.install.folder import engines_folder, install_once
from serve_app.engine.install.gpus import usable_gpus, why_no_gpu
from serve_app.engine.install.release import PINNED
from serve_app.errors import EngineError
from tests.released.machine import drover
from tests.support.installs import conda_channel, isolate, program, server_script, stub_installer
from tests.support.releases import Machine, release_server

BUILD = int(PINNED[1:])
CONDA = {"cpu_mkl_0": [], "cuda129_1": ["__cuda"]}


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path / "home")
    monkeypatch.setattr(debian, "is_debian", lambda: False)
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setenv("CONDA_OVERRIDE_CUDA", "")
    monkeypatch.setenv("STUB_GPU", "a card")
    conda_channel(monkeypatch, tmp_path / "channel", CONDA, version="9000")
    return Machine(monkeypatch, tmp_path / "root")


@pytest.fixture(autouse=True)
def releases(machine, tmp_path, monkeypatch):
    with release_server(monkeypatch, tmp_path / "releases") as server:
        server.assets = server.publish(BUILD)
        yield server


@pytest.fixture
def on_debian(monkeypatch):
    """Call it to say which build Debian offers."""

    def offer(number, **options):
        monkeypatch.setattr(debian, "is_debian", lambda: True)
        monkeypatch.setattr(debian, "install", stub_installer("debian", f"{number} (x)", **options))

    return offer


def official(variant, number=BUILD):
    return f"0.7.0 (build {number}, commit {variant})"


def look():
    reports, warnings = [], []
    found = usable_gpus(report=reports.append, warn=warnings.append)
    return [device.description for device in found], reports, "\n".join(warnings)


@pytest.mark.parametrize(
    ("cpu", "variant"), [("x86_64", "ubuntu-x64"), ("aarch64", "ubuntu-arm64")]
)
def test_other_systems_get_the_pinned_release_once(releases, monkeypatch, cpu, variant):
    monkeypatch.setattr(platform, "machine", lambda: cpu)
    releases.publish(BUILD + 1)
    assert (find_engine().origin, find_engine().build) == ("release", official(variant))
    assert len(releases.requests) == 2


def test_a_mac_has_one_build_for_its_cpu_and_gpu(monkeypatch):
    monkeypatch.setattr(gpus, "total_memory", lambda: 1)
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(sys, "platform", "darwin")
    assert find_engine(gpu=True) == find_engine()
    assert find_engine().build == official("macos-arm64")


@pytest.mark.parametrize(("driver", "cuda"), [("12.8", "12.8"), ("13.0", "12.8"), ("13.4", "13.4")])
def test_cuda_follows_the_driver_and_gets_its_runtime(machine, on_debian, driver, cuda):
    on_debian(11000)
    machine.nvidia(driver)
    binary, variant = find_engine(gpu=True), f"ubuntu-cuda-{cuda}-x64"
    assert binary.build == official(variant)
    assert binary.path.with_name("libcudart.so.12").read_text() == variant
    assert find_engine().origin == "debian"


def test_an_old_driver_gets_conda_forges_build(machine, monkeypatch):
    machine.nvidia("12.4")
    monkeypatch.setenv("CONDA_OVERRIDE_CUDA", "12.4")
    reports = []
    assert find_engine(gpu=True, report=reports.append).build == "7 (cuda129_1)"
    assert "a driver for CUDA 12.4" in reports[0]


def test_a_worker_with_every_gpu_hidden_installs_the_same_build(machine, monkeypatch):
    machine.nvidia()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert find_engine(gpu=True).build == official("ubuntu-cuda-12.8-x64")


def test_amd_gets_rocm_then_vulkan_then_conda_forge(machine, releases):
    machine.amd(rocm=True)
    assert find_engine(gpu=True).build == official("ubuntu-rocm-10.0-x64")
    shutil.rmtree(engines_folder())
    releases.publish(BUILD, ["ubuntu-vulkan-x64"])
    assert find_engine(gpu=True).build == official("ubuntu-vulkan-x64")
    shutil.rmtree(engines_folder())
    releases.publish(BUILD, ["ubuntu-vulkan-x64"], server_script().replace("CUDA0", "CPU"))
    _, reports, _ = look()
    assert any("GPU back end does not load" in report for report in reports)
    assert find_engine(gpu=True).origin == "conda-forge"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"digest": "sha256:" + "0" * 64}, "but its release gives sha256:000"),
        ({"digest": None}, "no SHA-256"),
        ({"browser_download_url": "/gone"}, "404"),
        ({"browser_download_url": 7}, "does not describe a release"),
        ({"name": "other"}, "no cpu archive"),
    ],
)
def test_a_release_that_cannot_be_had_falls_back_for_good(releases, change, cause):
    releases.assets[f"llama-{PINNED}-bin-ubuntu-x64.tar.gz"].update(change)
    reports = []
    assert find_engine(report=reports.append).origin == "conda-forge"
    assert cause in "\n".join(reports)
    releases.publish(BUILD)
    assert find_engine().origin == "conda-forge"
    assert not (engines_folder() / "release").exists()


def test_what_an_archive_needs_of_the_system_is_named(machine, releases):
    releases.publish(BUILD, ["ubuntu-x64"], "#!/bin/sh\nexit 127")
    listing = "libgomp.so.1 => not found\nlibc.so.6: version `GLIBC_2.38' not found"
    program(machine.root / "bin/ldd", f"#!/bin/sh\ncat <<'END'\n{listing}\nEND")
    reports = []
    assert find_engine(report=reports.append).origin == "conda-forge"
    assert "needs GLIBC_2.38, libgomp.so.1" in "\n".join(reports)


def test_the_first_releases_cuda_engine_stays(machine, releases):
    machine.nvidia()
    old = install_once(engines_folder() / "conda-forge-cuda", stub_installer("conda-forge"), print)
    assert (find_engine(gpu=True).path, releases.requests) == (old, [])


def test_a_choice_by_a_newer_drover_is_not_overwritten():
    find_engine()
    choice.file("cpu").write_text(json.dumps({"format": 2}))
    with pytest.raises(EngineError, match="newer Drover"):
        find_engine()


def test_with_no_gpu_nothing_is_installed_or_said():
    assert look() == ([], [], "")
    assert not engines_folder().exists()


def test_a_named_engine_is_believed(tmp_path, monkeypatch):
    monkeypatch.setenv("DROVER_LLAMA_SERVER", str(program(tmp_path / "mine/llama-server")))
    assert look() == (["a card"], [], "")


def test_an_unusable_gpu_is_explained_and_gets_no_engine(machine):
    machine.card("10de")
    found, _, warning = look()
    assert found == [] and "driver is not loaded" in warning
    with pytest.raises(EngineError, match="driver is not loaded"):
        find_engine(gpu=True)
    assert not [path for path in engines_folder().iterdir() if path.suffix != ".lock"]


def test_hiding_some_gpus_is_no_fault_but_hiding_all_is_explained(machine, monkeypatch):
    machine.nvidia(count=2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert look()[::2] == (["a card"], "")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "hidden by CUDA_VISIBLE_DEVICES" in look()[2]
    assert "hidden by CUDA_VISIBLE_DEVICES" in why_no_gpu(find_engine(gpu=True))


def test_an_integrated_gpu_is_mentioned_without_a_warning(machine):
    machine.card("8086", at="0000:00:02.0", driver="i915")
    machine.write("dev/dri/renderD128")
    machine.write("etc/vulkan/icd.d/intel_icd.json")
    found, (report,), warning = look()
    assert (found, warning) == ([], "") and "GGML_VK_VISIBLE_DEVICES=0" in report


def test_a_gpu_without_an_engine_for_it_is_never_an_error(machine, tmp_path, monkeypatch):
    machine.nvidia()
    monkeypatch.setenv("DROVER_OFFLINE", "1")
    assert "DROVER_OFFLINE" in look()[2]
    monkeypatch.delenv("STUB_GPU")
    monkeypatch.setenv("DROVER_LLAMA_SERVER", str(program(tmp_path / "mine/llama-server")))
    assert "no cuda back end for NVIDIA L0" in look()[2]


def test_doctor_shows_each_gpu_and_its_build_and_installs_nothing(machine, releases):
    machine.nvidia()
    machine.card("1002", at="0000:03:00.0")
    shown = drover("doctor", status=1)
    assert "NVIDIA L0 (24.0 GiB), for a cuda build" in shown and "load amdgpu" in shown
    assert "llama.cpp's official CUDA build, or else conda-forge's CUDA build" in shown
    assert releases.requests == []
    find_engine(), find_engine(gpu=True)
    assert official("ubuntu-cuda-12.8-x64") in drover("doctor")


@pytest.mark.parametrize(
    "build", ["0 (unknown)", "1 (fake)", "141 (052ddfa)", "7880 (x)", "0.7.0 (build 1, commit x)"]
)
def test_a_build_that_may_work_is_not_refused(tmp_path, monkeypatch, build):
    monkeypatch.setenv("DROVER_LLAMA_SERVER", str(program(tmp_path / "s", server_script(build))))
    assert find_engine().build.startswith(build)


@pytest.mark.parametrize(
    "script",
    [
        server_script("5649 (x)"),
        server_script("129 (x)").replace("-m,", "--log-colors    Enable colored logging\n-m,"),
    ],
    ids=["number", "help"],
)
def test_an_old_build_is_refused(tmp_path, monkeypatch, script):
    monkeypatch.setenv("DROVER_LLAMA_SERVER", str(program(tmp_path / "s", script)))
    with pytest.raises(EngineError, match=r"too old.*b6441.*DROVER_LLAMA_SERVER"):
        find_engine()


def test_an_upgrade_goes_beside_the_old_build_and_can_be_undone(machine, releases):
    machine.nvidia()
    old = find_engine(), find_engine(gpu=True)
    assert drover("engine", "upgrade").count("found no build newer") == 2
    releases.publish(BUILD + 5)
    releases.publish(BUILD + 6, ["macos-arm64"])
    printed = drover("engine", "upgrade")
    assert find_engine().build == official("ubuntu-x64", BUILD + 5)
    assert find_engine(gpu=True).build == official("ubuntu-cuda-12.8-x64", BUILD + 5)
    for line in printed.splitlines()[1::2]:
        shutil.rmtree(line.partition("delete ")[2])
    assert (find_engine(), find_engine(gpu=True)) == old


def test_debian_upgrades_from_debian_and_then_from_the_releases(on_debian):
    on_debian(11000)
    find_engine()
    on_debian(11100)
    assert find_engine().build == "11000 (x)"
    drover("engine", "upgrade")
    assert (find_engine().origin, find_engine().build) == ("debian", "11100 (x)")
    drover("engine", "upgrade")
    assert find_engine().build == official("ubuntu-x64")
    assert [path.name for path in engines_folder().glob("debian-*")] == ["debian-2"]


def test_conda_forge_is_upgraded_by_its_package_version(tmp_path, monkeypatch):
    monkeypatch.setenv("DROVER_LLAMA_RELEASES", "off")
    old = find_engine()
    assert "found no build newer" in drover("engine", "upgrade")
    conda_channel(monkeypatch, tmp_path / "later", CONDA, version="9001")
    drover("engine", "upgrade")
    assert find_engine().path == engines_folder() / "conda-forge-2/bin/llama-server" != old.path


@pytest.mark.parametrize("name", ["DROVER_LLAMA_RELEASES", "DROVER_OFFLINE", "DROVER_LLAMA_SERVER"])
def test_an_upgrade_that_cannot_work_fails_and_changes_nothing(releases, monkeypatch, name):
    old = find_engine()
    releases.publish(BUILD + 1)
    with monkeypatch.context() as changed:
        changed.setenv(name, "1")
        drover("engine", "upgrade", status=1)
    assert find_engine() == old


def test_an_estimator_is_installed_once_beside_an_engine_that_lacks_it(on_debian):
    on_debian(11000, estimator=False)
    old, reports = find_engine(), []
    on_debian(11100)
    other = estimator(old, reports.append)
    assert other.build == "11100 (x)" and other.tool("llama-fit-params").is_file()
    reports.clear()
    assert (estimator(old, reports.append), reports, find_engine()) == (other, [], old)
    assert estimator(other, reports.append) is other


def test_a_gpu_engine_borrows_the_small_cpu_build(machine, tmp_path, monkeypatch):
    machine.nvidia()
    program(tmp_path / "app/llama-fit-params", "#!/bin/sh\necho --fit")
    monkeypatch.setenv("DROVER_LLAMA_SERVER", str(program(tmp_path / "app/llama-server")))
    assert estimator(find_engine(), print).build == official("ubuntu-x64")


def test_a_failed_estimator_is_not_tried_again_that_day(releases, tmp_path, monkeypatch):
    monkeypatch.setenv("DROVER_LLAMA_SERVER", str(program(tmp_path / "app/llama-server")))
    with monkeypatch.context() as changed:
        changed.setenv("DROVER_OFFLINE", "1")
        assert (estimator(find_engine(), print), releases.requests) == (None, [])
    releases.releases.clear()
    assert estimator(find_engine(), print) is None
    releases.publish(BUILD)
    assert (estimator(find_engine(), print), len(releases.requests)) == (None, 1)
    later = time.time() + 25 * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    assert estimator(find_engine(), print).origin == "release"


def test_a_bundle_carries_an_estimator_and_downloads_none(on_debian, tmp_path, monkeypatch):
    on_debian(11000, estimator=False)
    old = find_engine()
    with monkeypatch.context() as changed:
        changed.setenv("DROVER_OFFLINE", "1")
        pack(tmp_path / "without", {"cpu": old}, {})
    on_debian(11100)
    pack(tmp_path / "with", {"cpu": old}, {})
    monkeypatch.setenv("DROVER_HOME", str(tmp_path / "empty"))
    monkeypatch.setenv("DROVER_BUNDLE", str(tmp_path / "with"))
    assert find_engine().build == old.build
    assert estimator(find_engine(), print).path.is_relative_to(tmp_path / "with")
    monkeypatch.setenv("DROVER_BUNDLE", str(tmp_path / "without"))
    assert estimator(find_engine(), print) is None
    assert not engines_folder().exists()


def test_a_build_that_reads_no_config_ini_has_no_settings(machine, monkeypatch):
    monkeypatch.setattr(config_ini, "SYSTEM_FILE", machine.write("config.ini", "model = x\n"))
    assert config_ini.settings(find_engine(), {}) == []
