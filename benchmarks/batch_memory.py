"""Peak memory of `drover batch` as its input grows: the real API over the stub engine, no Ray.

Run it on Linux, from the repository's root: python -m benchmarks.batch_memory
"""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.engines import fake_binary
from tests.support.local_api import EngineBackend, serving

DROVER = Path(sys.executable).parent / "drover"
CASES = (("jsonl", 10_000, 1000), ("jsonl", 100_000, 1000), ("json", 10_000, 20_000))
"""The format, the number of requests, and the bytes in each prompt."""


def write_input(path: Path, count: int, size: int) -> None:
    start, between, end = ("[", ",", "]") if path.suffix == ".json" else ("", "\n", "\n")
    with path.open("w") as file:
        file.write(start)
        for n in range(count):
            request = {"custom_id": f"c{n}", "prompt": f"{n} ".ljust(size, "x"), "max_tokens": 1}
            file.write((between if n else "") + json.dumps(request))
        file.write(end)


def peak_mib(source: Path, out: Path, url: str) -> float:
    # The kernel's own high-water mark. That of wait4 would include this process's, from the fork.
    command = [DROVER, "batch", source, "--out", out, "--url", url, "--model", "stub"]
    peak_kib = 0
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            if found := re.search(r"VmHWM:\s+(\d+)", status):
                peak_kib = int(found[1])
            time.sleep(0.01)
    if process.returncode:
        sys.exit(f"drover batch ended with status {process.returncode}")
    return peak_kib / 1024


def main() -> None:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        backend = stack.enter_context(contextlib.closing(EngineBackend(fake_binary(folder))))
        backend.add("stub", folder / "stub.gguf", slots=8)
        api = stack.enter_context(serving(backend))
        print("| input | requests | file size | peak memory | run again, all done |")
        print("| --- | --- | --- | --- | --- |")
        for suffix, count, size in CASES:
            source, out = folder / f"in.{suffix}", folder / f"out-{count}-{size}.jsonl"
            write_input(source, count, size)
            first, again = peak_mib(source, out, api.url), peak_mib(source, out, api.url)
            with out.open() as results:
                ids = sorted(json.loads(line)["custom_id"] for line in results)
            if ids != sorted(f"c{n}" for n in range(count)):
                sys.exit("the output does not hold each id once")
            print(
                f"| .{suffix}, {size:,}-byte prompts | {count:,} "
                f"| {source.stat().st_size / 2**20:.0f} MiB | {first:.1f} MiB | {again:.1f} MiB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
