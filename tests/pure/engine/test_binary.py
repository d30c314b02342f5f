import pytest

from serve_app.engine.build.binary import (
    Device,
    parse_devices,
    parse_features,
    parse_flags,
    unused_vector_units,
)

X86 = {"sse2", "avx", "avx2"}
PI_4, PI_5 = {"fp", "asimd"}, {"fp", "asimd", "asimddp"}


def test_flags_are_the_spellings_that_open_an_entry():
    text = f"""----- common params -----
-h,    --help, --usage                  print usage
-kvo,  --kv-offload, -nkvo, --no-kv-offload
{" " * 40}--only-mentioned, in a wrapped description
--fim-1.5b N                            like --also-mentioned
{" " * 40}- auto: a list
  -t, --threads N     indented
"""
    expected = "-h --help --usage -kvo --kv-offload -nkvo --no-kv-offload --fim-1.5b -t --threads"
    assert set(parse_flags(text)) == set(expected.split())
    assert parse_flags(text)["--help"] == {"-h", "--help", "--usage"}


def test_only_gpus_are_devices():
    text = """ggml_cuda_init: found 1 CUDA devices:
  Device 0: NVIDIA L4, compute capability 8.9, VMM: yes
Available devices:
  CUDA0: NVIDIA L4 (22478 MiB, 22000 MiB free)
  Vulkan0: AMD Radeon (RADV NAVI31) (2 MiB, 0 MiB free)
  BLAS: MKL (0 MiB, 0 MiB free)
  RPC0: 127.0.0.1:50052 (100 MiB, 100 MiB free)
"""
    assert parse_devices(text) == [
        Device("CUDA0", "NVIDIA L4", 22478 << 20, 22000 << 20),
        Device("Vulkan0", "AMD Radeon (RADV NAVI31)", 2 << 20, 0),
    ]
    assert parse_devices("Available devices:\n  (none)\n") == []


@pytest.mark.parametrize(
    ("info", "expected"),
    [
        ("n_threads = 2 / 2 | CUDA : ARCHS = 890 | FA = 1 | CPU : AVX2 = 1 | ", {"AVX2"}),
        ("n_threads = 2 / 2 | AVX = 1 | AVX2 = 0 | NEON = 0 | ", {"AVX"}),
        (
            "n_threads = 4 / 4 | CPU : NEON = 1 | SVE_CNT = 16 | Metal : BF16 = 1",
            {"NEON", "SVE_CNT"},
        ),
        ("", set()),
    ],
)
def test_features_are_those_of_the_cpu_back_end(info, expected):
    assert parse_features(info) == expected


@pytest.mark.parametrize(
    ("host", "features", "unused"),
    [
        (X86, {"SSE3"}, ["AVX", "AVX2"]),
        (X86, {"AVX", "AVX2"}, []),
        (X86 | {"avx512bw"}, {"AVX", "AVX2"}, ["AVX-512"]),
        ({"sse2"}, {"SSE3"}, []),
        (PI_4, {"NEON"}, []),
        (PI_5, {"NEON"}, ["dot product"]),
        (PI_5 | {"i8mm"}, {"NEON", "DOTPROD"}, ["int8 matrix"]),
        (X86, set(), []),  # A build that does not say is not accused.
    ],
)
def test_unused_vector_units(host, features, unused):
    assert unused_vector_units(host, features) == unused
