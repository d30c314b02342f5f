#!/usr/bin/env python3
"""A stand-in for llama-server, for faults and relay benchmarks. It needs only the standard library.

`launcher(folder)` writes an executable for DROVER_LLAMA_SERVER. It counts (`fake_model`) until
`script` tells it what to say (`fake_script`).
Faults are chosen by the --fake-* flags in FAKE_FLAGS, or by a word in the prompt:

    FAKE:crash    exit after three tokens
    FAKE:error    an error event after three tokens
    FAKE:stall    generate nothing ever again, while /health says 200
    FAKE:hold     pause after eight tokens, until `release`
    FAKE:burn=S   use the CPU for S seconds within one batch
    FAKE:flood    write 20 MB to the log
"""

import json
import os
import shlex
import signal
import socket
import sys
import time
from pathlib import Path

BUILD = "1 (fake)"
FLAGS = (
    "-m, --model FNAME; -a, --alias NAME; --host HOST; --port PORT; -np, --parallel N; "
    "-c, --ctx-size N; -t, --threads N; -tb, --threads-batch N; -b, --batch-size N; "
    "-ub, --ubatch-size N; -cram, --cache-ram N; -fa, --flash-attn [on|off|auto]; "
    "-lm, --load-mode MODE; -dev, --device LIST; -ngl, --gpu-layers, --n-gpu-layers N; "
    "-fit, --fit [on|off]; -sps, --slot-prompt-similarity N; --slot-save-path PATH; "
    "-mm, --mmproj FILE; -md, --model-draft FNAME; --lora FNAME; --chat-template NAME; "
    "--chat-template-file FILE; --rpc SERVERS; --poll N; -s, --seed N; --metrics; "
    "--embedding, --embeddings; --rerank, --reranking; --jinja, --no-jinja; --log-prefix; "
    "-fitt, --fit-target MIB; -fitp, --fit-print [on|off]; "
    "-kvu, --kv-unified; -v, --verbose; --list-devices; --version; -h, --help"
)
FAKE_FLAGS = {
    "--fake-tps N": "tokens per second for each stream (default: no limit)",
    "--fake-prompt-tps N": "prompt tokens per second (default: no limit)",
    "--fake-pad N": "bytes of padding in each streamed event",
    "--fake-load SECONDS": "time taken to load",
    "--fake-exit CODE": "exit instead of loading",
    "--fake-exit-if FILE": "exit instead of loading while this file exists",
    "--fake-log TEXT": "a line to log first",
    "--fake-trained N": "the most context that a slot gets",
    "--fake-weights MIB": "what its llama-fit-params says that the weights take (default: 100)",
    "--fake-token KIB": "and each token's KV cache (default: 1)",
    "--fake-ignore-term": "ignore SIGTERM",
    "--fake-functions": "say that the chat template supports tools",
    "--fake-trim": "have a chat template that trims each message",
    "--fake-forget": "restore slots with success, yet reuse nothing",
}
ENTRIES = dict.fromkeys(FLAGS.split("; "), "as in llama-server") | FAKE_FLAGS


def launcher(folder, *, gpu_mib=24576, gpu_free_mib=None):
    """Write `folder/llama-server` and its llama-fit-params.

    It lists one GPU of this size for each CUDA_VISIBLE_DEVICES.
    """
    free = gpu_mib if gpu_free_mib is None else gpu_free_mib
    Path(folder).mkdir(parents=True, exist_ok=True)
    command = shlex.join([sys.executable, "-IS", str(Path(__file__).resolve())])
    for name in ("llama-fit-params", "llama-server"):
        path = Path(folder, name)
        # The comment changes with the flags, so that a remembered --help is never out of date.
        path.write_text(
            f"#!/bin/sh\n# {list(ENTRIES)}\n"
            f'FAKE_GPU_MIB={gpu_mib},{free} exec {command} --as-{name} "$@"\n'
        )
        path.chmod(0o755)
    return path


def inspect(pid):
    """What a running fake says of itself: argv, env, cores, and the prompts it has begun."""
    return _control(pid, "GET", "")


def script(pid, **attributes):
    """Set attributes of a running fake's `Script`, such as `tokens` and `plan`."""
    _control(pid, "POST", json.dumps(attributes, default=vars))


def _control(pid, method, body):
    import psutil

    argv = psutil.Process(pid).cmdline()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(10)
        connection.connect(argv[argv.index("--host") + 1])
        head = f"{method} /fake HTTP/1.1\r\nConnection: close\r\nContent-Length: {len(body)}"
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        with connection.makefile("rb") as reply:
            return json.loads(reply.read().partition(b"\r\n\r\n")[2])


def release(pid):
    os.kill(pid, signal.SIGUSR1)


def parse(argv):
    """Options by their last long name, without the dashes."""
    known = {}
    for entry in ENTRIES:
        names = [word.rstrip(",") for word in entry.split() if word.startswith("-")]
        known |= dict.fromkeys(names, (names[-1][2:], len(entry.split()) > len(names)))
    options, words = {}, iter(argv)
    for word in words:
        if word not in known:
            sys.exit(f"error: invalid argument: {word}")
        name, has_value = known[word]
        options[name] = next(words) if has_value else True
    return options


def print_devices():
    total, free = os.environ.get("FAKE_GPU_MIB", "0,0").split(",")
    visible = [n for n in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if n]
    print("Available devices:")
    for index, number in enumerate(visible if int(total) else []):
        print(f"  CUDA{index}: Fake GPU {number} ({total} MiB, {free} MiB free)")


def print_fit(options):
    """As llama-fit-params, for a model of 32 equal layers that have all its weights and cache."""
    tokens = int(options["ctx-size"]) or 8192
    sizes = int(options.get("fake-weights", 100)), tokens * int(options.get("fake-token", 1)) >> 10
    gpus = [name for name in options["device"].split(",") if name != "none"]
    if "fit-print" not in options:
        free = int(os.environ["FAKE_GPU_MIB"].split(",")[1])
        room = sum(free - int(margin) for margin in options["fit-target"].split(","))
        return print(f"-c {tokens} -ngl {max(0, min(32, 32 * room // sum(sizes)))}")
    layers = min(32, int(options.get("n-gpu-layers", 32))) if gpus else 0
    for name in gpus:
        print(name, *(size * layers // 32 // len(gpus) for size in sizes), 0)
    return print("Host", *(size * (32 - layers) // 32 for size in sizes), 0)


def main(argv, program):
    options = parse(argv)
    if "help" in options:
        return print("\n".join(f"{entry:<38}  {text}" for entry, text in ENTRIES.items()))
    if "version" in options:
        return print(f"version: {BUILD}", file=sys.stderr)
    if "list-devices" in options:
        return print_devices()
    if program == "--as-llama-fit-params":
        return print_fit(options)

    print("I system_info: n_threads = 1 | CPU : AVX = 1 | AVX2 = 1 | NEON = 1 |", file=sys.stderr)
    print(options.get("fake-log", "I loading model"), file=sys.stderr, flush=True)
    if "fake-exit" in options:
        sys.exit(int(options["fake-exit"]))
    if "fake-exit-if" in options and Path(options["fake-exit-if"]).exists():
        sys.exit("E failed to load model")
    ignore = "fake-ignore-term" in options
    signal.signal(signal.SIGTERM, signal.SIG_IGN if ignore else lambda *_: os._exit(0))

    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
    from tests.support.fake_server import serve

    return serve(options, argv, ready_at=time.monotonic() + float(options.get("fake-load", 0)))


if __name__ == "__main__":
    # The marker lets a test find fakes among processes by the engine's usual name.
    markers = [word for word in sys.argv[1:2] if word.startswith("--as-")]
    main(sys.argv[1 + len(markers) :], "".join(markers))
