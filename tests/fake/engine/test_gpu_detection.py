import os
import platform
import sys

import pytest

from serve_app.engine.hardware import gpus
from serve_app.engine.hardware.gpus import find_gpus
from tests.support.releases import Machine


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    return Machine(monkeypatch, tmp_path)


def test_display_chips_virtual_adapters_and_other_devices_are_no_gpus(machine):
    for number, vendor in enumerate(("1a03", "102b", "1234", "15ad", "1af4", "1d0f")):
        machine.card(vendor, at=f"0000:0{number}:00.0")
    machine.card("1002", at="0000:10:00.0", device="515e")
    machine.card("10de", at="0000:11:00.0", kind="040300")
    machine.card("10de", at="0000:12:00.0", driver="vfio-pci")
    assert find_gpus() == []


def test_nvidias_driver_gives_names_memory_and_its_cuda(machine):
    machine.nvidia("13.0", count=2)
    assert [(g.name, g.memory, g.back_end, g.problem) for g in find_gpus()] == [
        (f"NVIDIA L{n}", 24 << 30, "cuda", "") for n in range(2)
    ]
    assert gpus.cuda_version() == (13, 0)
    machine.nvidia_smi("echo 'GPU-a, [N/A], NVIDIA GB10'")
    assert [(gpu.memory, gpu.problem) for gpu in find_gpus()] == [(None, "")]


@pytest.mark.parametrize(
    ("driver", "says", "cause"),
    [
        (None, "", "driver is not loaded"),
        ("nouveau", "NVIDIA-SMI has failed", "driver is not loaded"),
        ("nvidia", "Failed to initialize NVML: Driver/library version mismatch", "restart"),
        ("nvidia", "", "--gpus all"),
    ],
)
def test_an_unusable_nvidia_card_has_its_name_and_cause(machine, driver, says, cause):
    machine.card("10de", device="2684", driver=driver)
    machine.write("usr/share/misc/pci.ids", "1002  AMD\n\t2684  No\n10de  N\n\t2684  RTX 4090\n")
    machine.nvidia_smi(f"echo '{says}'; exit 9")
    (gpu,) = find_gpus()
    assert gpu.name == "NVIDIA RTX 4090" and cause in gpu.problem


@pytest.mark.parametrize(
    ("value", "hidden"),
    [
        ("", [1, 1]),
        ("-1", [1, 1]),
        ("1", [1, 0]),
        ("GPU-1", [1, 0]),
        ("MIG-7", [0, 1]),
        ("1,0", [0, 0]),
    ],
)
def test_a_variable_hides_gpus(machine, value, hidden):
    machine.nvidia(count=2)
    found = find_gpus({"CUDA_VISIBLE_DEVICES": value})
    assert [gpu.hidden for gpu in found] == hidden
    assert ["CUDA_VISIBLE_DEVICES" in gpu.problem for gpu in found] == hidden


@pytest.mark.parametrize(
    ("rocm", "absent", "back_end", "cause"),
    [
        (True, [], "rocm", ""),
        (False, [], "vulkan", ""),
        (True, ["kfd"], "vulkan", ""),
        (True, ["kfd", "radeon_icd.json"], "rocm", "/dev/kfd is missing"),
        (False, ["radeon_icd.json"], "vulkan", "no Vulkan driver"),
        (False, ["dri/renderD128"], "vulkan", "--device /dev/dri"),
        (False, ["drm/renderD128"], "vulkan", "amdgpu"),
    ],
)
def test_an_amd_card_gets_rocm_or_else_vulkan(machine, rocm, absent, back_end, cause):
    machine.amd(rocm=rocm)
    for name in absent:
        next(machine.root.rglob(name)).unlink()
    (gpu,) = find_gpus()
    assert (gpu.back_end, gpu.memory, bool(gpu.problem)) == (back_end, 16 << 30, bool(cause))
    assert cause in gpu.problem


def test_a_device_that_this_user_may_not_open_is_named(machine, monkeypatch):
    machine.amd(rocm=True)
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert "no permission on /dev/dri/renderD128" in find_gpus()[0].problem


def test_an_integrated_gpu_is_used_on_request_or_with_much_memory(machine):
    apu = machine.amd()
    machine.write(f"{apu}/hwmon/hwmon1/in1_input")
    machine.card("8086", at="0000:00:02.0", driver="i915")
    machine.write("etc/vulkan/icd.d/intel_icd.json")
    assert [gpu.integrated for gpu in find_gpus()] == [True, False]
    machine.write(f"{apu}/mem_info_vram_total", str(512 << 20))
    assert all("integrated" in gpu.obstacle for gpu in find_gpus())
    assert find_gpus({"GGML_VK_VISIBLE_DEVICES": "0"})[0].obstacle == ""


def test_lavapipe_counts_only_with_both_variables(machine):
    driver = {"VK_ICD_FILENAMES": str(machine.write("usr/share/vulkan/icd.d/lvp_icd.json"))}
    device = {"GGML_VK_VISIBLE_DEVICES": "0"}
    assert find_gpus(driver) == find_gpus(device) == []
    assert [(gpu.back_end, gpu.obstacle) for gpu in find_gpus(driver | device)] == [("vulkan", "")]


@pytest.mark.parametrize(("architecture", "back_ends"), [("arm64", ["metal"]), ("x86_64", [])])
def test_only_apple_silicon_has_metal(monkeypatch, architecture, back_ends):
    monkeypatch.setattr(gpus, "total_memory", lambda: 1)
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(platform, "machine", lambda: architecture)
    assert [gpu.back_end for gpu in find_gpus()] == back_ends
